"""Decides whether user-defined code is still the code that a run recorded.

Under the same library versions, its trace decides. A trace changes with the version of JAX, so
after an upgrade its source and its outputs on fixed inputs decide. Code that a trace does not fully
show, such as a host callback, must match in all three.
"""

import dataclasses
import functools
import importlib.metadata
import platform
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrobust._version import __version__
from jaxrobust.runs.digests import hash_json
from jaxrobust.runs.schema import CodeDescription, CodeEntry, Record
from jaxrobust.runs.source_hash import hash_source

_MAX_STORED_OUTPUTS = 32
_OUTPUT_TOLERANCE = 1e-3  # Relative to the largest output. Another compiler rounds differently.


@dataclasses.dataclass(frozen=True, eq=False)
class CodeIdentity:
    """User-defined code within a run's settings. `CodeRegistry` replaces it with an id.

    Attributes:
        trace_digest: The hash of its trace, which format 1 stored as the id.
        is_opaque: Whether it computes something that `trace_digest` does not cover.
        roots: The functions and values from which its source is reachable.
        compute_outputs: Returns a pytree of its outputs on fixed inputs.
        is_in_format_1: False if format 1 stored no id for this kind of code.
    """

    trace_digest: str
    is_opaque: bool
    roots: Sequence[Any]
    compute_outputs: Callable[[], Any]
    is_in_format_1: bool = True

    @functools.cached_property
    def description(self) -> CodeDescription:
        """Its entry in a record's `code`, without the id."""
        outputs = _summarize_outputs(self.compute_outputs())  # First, so that lazy state is loaded.
        hashes = hash_source(self.roots)
        trace = hash_json([self.trace_digest, *hashes]) if self.is_opaque else self.trace_digest
        return {
            "versions": get_versions(),
            "trace": trace,
            "source": hashes.source,
            "outputs": outputs,
        }

    def matches_entry(self, stored: CodeDescription, *, check_source: bool = True) -> bool:
        """Returns whether `stored` describes this code.

        Args:
            stored: An entry of a record's `code`.
            check_source: Whether the source must be unchanged after a library upgrade.
        """
        current = self.description
        if stored["trace"] != current["trace"]:
            is_edited = check_source and stored["source"] != current["source"]
            if is_edited or stored["versions"] == current["versions"]:
                return False
        elif not self.is_opaque:
            return True
        expected = np.array(stored["outputs"])
        actual = np.array(current["outputs"])
        tolerance = _OUTPUT_TOLERANCE * abs(expected).max(initial=0)
        return expected.shape == actual.shape and bool((abs(actual - expected) <= tolerance).all())


class CodeRegistry:
    """Assigns code the id that it has in `record`, or else a new id.

    Attributes:
        entries: The `code` of the next record.
    """

    def __init__(self, record: Record | None) -> None:
        self.entries: list[CodeEntry] = list(record.get("code", ())) if record else []
        self._is_format_1 = record is not None and record["format"] == 1
        self._get_id = functools.cache(self._register_identity)

    def resolve_identities(self, value: Any) -> Any:
        """Returns nested settings as JSON values, with an id in place of each `CodeIdentity`."""
        if isinstance(value, list | tuple):
            return [self.resolve_identities(item) for item in value]
        if isinstance(value, dict):
            return {key: self.resolve_identities(item) for key, item in value.items()}
        return self._get_id(value) if isinstance(value, CodeIdentity) else value

    def _register_identity(self, identity: CodeIdentity) -> str | None:
        current = identity.description
        for index, stored in enumerate(self.entries):
            if identity.matches_entry(stored):
                self.entries[index] = {
                    "id": stored["id"],
                    **current,
                    "outputs": stored["outputs"],  # So that rounding errors cannot accumulate.
                }
                return stored["id"]
        code_id: str | None = identity.trace_digest
        if self._is_format_1:
            code_id = code_id if identity.is_in_format_1 else None
        elif identity.is_opaque:
            code_id = hash_json([current["trace"], current["outputs"]])
        self.entries.append({"id": code_id, **current})
        return code_id


def get_versions() -> dict[str, str]:
    """Returns the versions on which a trace or bytecode depends."""
    libraries = {name: importlib.metadata.version(name) for name in ("jax", "flax", "optax")}
    return libraries | {"jaxrobust": __version__, "python": platform.python_version()}


def _summarize_outputs(outputs: Any) -> list[float]:
    """Returns a few signed sums, to one of which each output value contributes."""
    arrays = [leaf for leaf in jax.tree.leaves(outputs) if not _is_key(leaf)]
    values = np.concatenate([np.asarray(array, float).ravel() for array in arrays])
    # arcsinh keeps a masked logit of -1e9 from dominating its sum.
    values = np.arcsinh(np.where(np.isfinite(values), values, 0))
    signs = np.random.RandomState(0).choice([-1, 1], len(values))
    return np.bincount(np.arange(len(values)) % _MAX_STORED_OUTPUTS, signs * values).tolist()


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
