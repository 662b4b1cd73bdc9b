"""Hashes a jaxpr, and fails closed: one with a parameter of an unknown type gets no cache key.

Stored runs hold `Fingerprint.digest`, so the bytes that it hashes must not change. Whatever they
leave out goes into `Fingerprint.details`, which only the in-process caches use.
"""

import dataclasses
import enum
import functools
import hashlib
import operator
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxrobust.runtime.jaxprs import open_jaxpr

# A `jit` whose name starts with this is one of our GPU kernels, and holds closures that are new in
# each trace. Only its digest counts: the name and the shapes.
KERNEL_PREFIX = "jaxrobust_kernel_"

_CALLBACK_PRIMITIVES = ("pure_callback", "io_callback", "buffer_callback")
_SCALAR_TYPES = (int, float, complex, str, bytes, enum.Enum, np.dtype, type(None))
_VALUE_TYPES = (  # Immutable, and equal only if they mean the same.
    type,
    frozenset,
    range,
    core.Primitive,
    jax.P,
    jax.core.AbstractValue,
    jax.sharding.AbstractMesh,
    jax.sharding.Mesh,
    jax.sharding.Sharding,
    jax.tree_util.PyTreeDef,
)
_PRIVATE_VALUE_TYPE_NAMES = {"FlatTree", "UnspecifiedValue"}  # The same, in `jax._src`.
# Parameters that cannot change a primitive's values. A rule shows in the trace that applies it.
_IGNORED_PARAMETERS = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
    "custom_vmap_call": ("rule",),
    "debug_callback": ("callback", "effect"),
    "remat2": ("policy",),
    **dict.fromkeys(_CALLBACK_PRIMITIVES, ("callback",)),  # These count by their identity.
}


class Fingerprint(NamedTuple):
    """What one trace computes, captured arrays included.

    Attributes:
        digest: A hash that other processes agree on.
        callbacks: The host callbacks, which cannot be hashed.
        details: The other parameters that `digest` leaves out, or None if one has an unknown type.
    """

    digest: str
    callbacks: tuple
    details: tuple | None

    def has_same_callbacks(self, other: Fingerprint) -> bool:
        """Returns whether `other`, which has the same digest, calls the same host objects."""
        return all(map(operator.is_, self.callbacks, other.callbacks, strict=True))

    def get_cache_key(self, retraced: Fingerprint) -> Hashable:
        """Returns a key for the compiled program, or None if it must not be cached.

        Args:
            retraced: The fingerprint of a second trace of the same function.
        """
        is_stable = self == retraced and self.has_same_callbacks(retraced)
        return self if is_stable and self.details is not None else None


def fingerprint_jaxpr(jaxpr: Any) -> Fingerprint:
    """Returns the fingerprint of a jaxpr with its constants."""
    tokens = _Serializer().serialize_value(jaxpr)
    digest = hashlib.sha256(b"".join(x for x in tokens if type(x) is bytes)).hexdigest()[:32]
    callbacks = tuple(x.value for x in tokens if type(x) is _Callback)
    details = tuple(x.value for x in tokens if type(x) is _Detail)
    is_complete = not any(type(x) is _Unknown for x in tokens)
    return Fingerprint(digest, callbacks, details if is_complete else None)


class _Callback(NamedTuple):
    """A host callback, which is compared by its id."""

    value: Any


class _Detail(NamedTuple):
    """A hashable parameter that is compared by equality, within one process."""

    value: Any


class _Unknown(NamedTuple):
    """A parameter that cannot be compared, so that its program must not be cached."""

    value: Any


type _Token = bytes | _Callback | _Detail | _Unknown


class _Serializer:
    """Converts jaxprs and their parameters to a flat list of tokens."""

    def __init__(self) -> None:
        # By id. A jitted function is one jaxpr, however often it is called.
        self._jaxpr_tokens: dict[int, list[_Token]] = {}

    def serialize_value(self, value: Any) -> list[_Token]:
        if hasattr(value, "eqns"):
            if id(value) not in self._jaxpr_tokens:
                self._jaxpr_tokens[id(value)] = self._serialize_jaxpr(value)
            return self._jaxpr_tokens[id(value)]
        if isinstance(value, tuple | list):
            tokens = [token for item in value for token in self.serialize_value(item)]
            if type(value).__name__ == "PRNGImpl":  # Its functions are those of its name.
                tokens = _keep_digest_tokens(tokens)
            return [b"%d(" % len(value), *tokens]
        if isinstance(value, Mapping):
            return self.serialize_value(sorted(value.items(), key=lambda item: str(item[0])))
        if isinstance(value, _SCALAR_TYPES):
            return [repr(value).encode() + b","]
        if isinstance(value, jax.core.Tracer):  # A Pallas kernel can capture its references.
            return [_Unknown(value)]
        if hasattr(value, "__array__") and not isinstance(value, type):
            is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
            array = np.asarray(jax.random.key_data(value) if is_key else value)
            return [f"{array.dtype}{array.shape}".encode(), array.tobytes()]
        return self._serialize_details(value)

    def _serialize_details(self, value: Any) -> list[_Token]:
        if isinstance(value, _VALUE_TYPES):
            return [_Detail(value)]
        if type(value).__module__.startswith("jax."):
            if any(x.__name__ in _PRIVATE_VALUE_TYPE_NAMES for x in type(value).__mro__):
                return [_Detail(value)]
            if dataclasses.is_dataclass(value):
                tokens = self.serialize_value(
                    [getattr(value, x.name) for x in dataclasses.fields(value)]
                )
                if all(type(x) in (bytes, _Detail) for x in tokens):
                    return [_Detail((type(value), *tokens))]
        return [_Unknown(value)]

    def _serialize_jaxpr(self, closed_jaxpr: Any) -> list[_Token]:
        tokens = self.serialize_value(list(getattr(closed_jaxpr, "consts", ())))
        jaxpr = open_jaxpr(closed_jaxpr)
        variable_indices: dict[Any, int] = {}

        def add_variables(*variables: Any) -> None:
            tokens.append(b"%d(" % len(variables))
            for x in variables:
                tokens.append(_serialize_type(x.aval))
                if hasattr(x, "val"):
                    tokens.extend(self.serialize_value([x.val]))
                else:
                    tokens.append(b"%d," % variable_indices.setdefault(x, len(variable_indices)))

        add_variables(*jaxpr.constvars, *jaxpr.invars)
        for equation in jaxpr.eqns:
            name = equation.primitive.name
            if name in _CALLBACK_PRIMITIVES:
                tokens.append(_Callback(equation.params["callback"]))
            tokens.append(name.encode() + b"2(")
            add_variables(*equation.invars, *equation.outvars)
            tokens.append(b"%d(" % len(equation.params))
            ignored = equation.params if _is_kernel(equation) else _IGNORED_PARAMETERS.get(name, ())
            for parameter_name, value in equation.params.items():
                value_tokens = self.serialize_value(value)
                is_ignored = parameter_name in ignored
                tokens.extend(_keep_digest_tokens(value_tokens) if is_ignored else value_tokens)
        add_variables(*jaxpr.outvars)
        return tokens


def _is_kernel(equation: Any) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"].startswith(KERNEL_PREFIX)


def _keep_digest_tokens(tokens: list[_Token]) -> list[_Token]:
    return [x for x in tokens if type(x) is bytes]


@functools.lru_cache(maxsize=4096)
def _serialize_type(abstract_value: Any) -> bytes:
    return f"{getattr(abstract_value, 'dtype', '')}{getattr(abstract_value, 'shape', '')}".encode()
