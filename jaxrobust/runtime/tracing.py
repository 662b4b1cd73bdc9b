"""Traces user-defined functions, and identifies what they compute at the time of the call.

The identities are keys for `compilation.compile_cached`. None means that no key is safe.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self

import flax.errors
import jax
import jax.numpy as jnp

from jaxrobust.errors import InputError
from jaxrobust.runtime.compilation import combine_identities
from jaxrobust.runtime.fingerprint import Fingerprint, fingerprint_jaxpr

TRAINING_MODE_HINT = (
    "Is it in training mode, with dropout or batch statistics enabled? "
    "Use inference mode, and pass any randomness as a defense."
)
# JAX raises one of these for a function that it cannot differentiate.
NO_GRADIENT_ERRORS = (TypeError, ValueError, NotImplementedError)


@dataclasses.dataclass(frozen=True, eq=False)
class FingerprintedFunction:
    """A user-defined function that can be a static argument of a compiled program.

    Two are equal if they wrap the same function, and it computed the same when each was made.

    Attributes:
        function: The function to call.
        identity: The `identity` for `compile_cached`. If it is None, no other instance is equal.
    """

    function: Callable
    identity: Hashable

    @classmethod
    def from_trace(cls, function: Callable, *arguments: Any, gradient: bool = False) -> Self:
        """Returns `function` with its fingerprint for `arguments`, which may be abstract.

        With `gradient`, the fingerprint also covers the gradient in the last argument.
        """
        identities = [id(function), fingerprint_forward(function, *arguments)[0]]
        if gradient:
            identities.append(fingerprint_gradient(function, *arguments))
        return cls(function, combine_identities(*identities))

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def __eq__(self, other: object) -> bool:
        if self.identity is None or not isinstance(other, FingerprintedFunction):
            return self is other
        return self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)


def fingerprint_forward(function: Callable, *arguments: Any) -> tuple[Hashable, Any]:
    """Returns the identity of `function` for `arguments`, and the shapes of its output.

    The identity covers captured values, and a host callback by its id. It is None if each trace
    creates a new callback, or if the trace has a parameter that cannot be hashed.
    """
    first, second, output_shapes = _trace_twice(function, *arguments)
    return first.get_cache_key(second), output_shapes


def fingerprint_gradient(function: Callable, *arguments: Any) -> Hashable:
    """Returns the identity of the gradient of `function` in its last argument.

    A forward trace does not show custom derivative rules. Functions without a gradient all have
    the same identity.
    """
    gradient = make_probe_gradient(function, len(arguments) - 1)
    try:
        return fingerprint_forward(gradient, *arguments)[0]
    except NO_GRADIENT_ERRORS:
        return "none"


def make_probe_gradient(function: Callable, argument_index: int = 0) -> Callable:
    """Returns the gradient of a scalar that depends on every output value of `function`."""
    return jax.grad(lambda *inputs: jnp.sin(function(*inputs)).sum(), argument_index)


def trace_function(function: Callable, *arguments: Any) -> tuple[str, tuple | None, Any]:
    """Traces `function` for `arguments`, to identify it in a stored run.

    Returns:
        A digest that is the same in other processes; the host callbacks, which the digest omits,
        or None if each trace creates new ones; and the shapes of the output.
    """
    first, second, output_shapes = _trace_twice(function, *arguments)
    callbacks = first.callbacks if first.has_same_callbacks(second) else None
    return first.digest, callbacks, output_shapes


@contextlib.contextmanager
def translate_trace_errors() -> Iterator[None]:
    """Converts the errors of a model that JAX cannot trace to InputError."""
    try:
        yield
    except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
        cause = str(error).split(" (http")[0]
        raise InputError(f"model needs state: {cause} {TRAINING_MODE_HINT}") from error
    except flax.errors.TraceContextError as error:
        raise InputError(
            f"model mutates its state. {TRAINING_MODE_HINT} "
            "Pass an NNX module directly, without nnx.jit."
        ) from error
    except jax.errors.TracerArrayConversionError as error:
        raise InputError(
            "model converts a traced array to NumPy. Use jax.numpy or jax.pure_callback."
        ) from error


def _trace_twice(function: Callable, *arguments: Any) -> tuple[Fingerprint, Fingerprint, Any]:
    """Returns the fingerprints of two traces, and the shapes of the output.

    Raises:
        InputError: If the digests differ. Compiling would freeze one sample of the function's
            internal randomness, and certify only that.
    """
    fingerprints = []
    for _ in range(2):
        with translate_trace_errors():
            # The new lambda keeps JAX from returning an earlier trace.
            trace = jax.make_jaxpr(lambda *inputs: function(*inputs), return_shape=True)
            jaxpr, output_shapes = trace(*arguments)
        fingerprints.append(fingerprint_jaxpr(jaxpr))
    first, second = fingerprints
    if first.digest != second.digest:
        raise InputError(
            "model is not deterministic: two traces with the same input shape differ. "
            + TRAINING_MODE_HINT
        )
    return first, second, output_shapes
