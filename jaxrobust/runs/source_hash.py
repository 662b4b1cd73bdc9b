"""Hashes the user's source code and values that are reachable from a callable.

The functions and classes of installed libraries count by name, and their objects by the arrays that
they hold. Comments, blank lines and unreachable code do not count.
"""

import argparse
import collections
import contextlib
import functools
import hashlib
import inspect
import io
import linecache
import re
import sys
import textwrap
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np

_LIBRARIES = {"jax", "jaxlib", "flax", "optax", "numpy", "jaxrobust", *sys.stdlib_module_names}
# The types whose `repr` states their full value.
_REPR_TYPES = (int, float, complex, str, bytes, bytearray, Decimal, Fraction, range, np.dtype)
_ARRAY_TYPES = (jax.Array, np.ndarray, np.generic)
_SEQUENCE_TYPES = (list, tuple, collections.deque)
_IGNORED_TOKENS = (tokenize.COMMENT, tokenize.NL)
# The attributes in which an object of a library holds the user's functions and values.
_CONTENT_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
    SimpleNamespace: ("__dict__",),
    argparse.Namespace: ("__dict__",),
    property: ("fget",),
    functools.cached_property: ("func",),
    slice: ("start", "stop", "step"),
    re.Pattern: ("pattern", "flags"),
    classmethod: ("__func__",),
    jax.custom_vjp: ("fun", "fwd", "bwd"),
    jax.custom_jvp: ("fun", "jvp"),
}


class SourceHash(NamedTuple):
    """The hashes of some reachable code.

    Attributes:
        source: Of the source text and the values. It does not depend on the Python version.
        bytecode: Of the code that is loaded, which differs from a file that was edited since.
    """

    source: str
    bytecode: str


def hash_source(roots: Sequence[Any]) -> SourceHash:
    """Hashes all that is reachable from `roots`, whose packages count as user code if installed."""
    modules = (getattr(root, "__module__", None) or "" for root in roots)
    hasher = _SourceHasher({name.partition(".")[0] for name in modules})
    source = hasher.hash_value(list(roots))
    return SourceHash(source.hex()[:16], hasher.bytecode.hexdigest()[:16])


class _SourceHasher:
    """Traverses a graph of Python values, and accumulates the hash of the bytecode in it."""

    def __init__(self, root_packages: set[str]) -> None:
        self.bytecode = hashlib.sha256()
        self._root_packages = root_packages
        self._visited: dict[int, tuple[Any, bytes]] = {}  # The value keeps its id from reuse.

    def hash_value(self, value: Any) -> bytes:
        """Returns a hash, or nothing for a value without content, such as a library's state."""
        if isinstance(value, _REPR_TYPES):
            return hashlib.sha256(repr(value).encode()).digest()
        if id(value) not in self._visited:
            self._visited[id(value)] = value, b""  # Ends a cycle.
            contents = b"".join(self._serialize_value(value))
            self._visited[id(value)] = value, contents and hashlib.sha256(contents).digest()
        return self._visited[id(value)][1]

    def _serialize_value(self, value: Any) -> Iterator[bytes]:
        if isinstance(value, _ARRAY_TYPES):
            array = _convert_to_numpy(value)
            yield f"{array.dtype}{array.shape}".encode()
            yield self.hash_value(array.tolist()) if array.dtype.hasobject else array.tobytes()
        elif isinstance(value, Mapping):
            yield from self._serialize_items(value)
        elif isinstance(value, _SEQUENCE_TYPES):
            yield from self._serialize_items(dict(enumerate(value)))
        elif isinstance(value, set | frozenset):
            yield from sorted(map(self.hash_value, value))
        elif isinstance(value, FunctionType) and self._is_user_function(value):
            yield from self._serialize_function(value)
        elif isinstance(value, type):
            yield from self._serialize_class(value)
        elif isinstance(value, PurePath):
            if value.suffix:  # Only a file's name counts, so that its directory can move.
                yield self.hash_value(value.name)
        elif not isinstance(value, ModuleType):
            yield from self._serialize_object(value)

    def _serialize_items(self, items: Mapping[Any, Any]) -> list[bytes]:
        pairs = ((self.hash_value(key), self.hash_value(item)) for key, item in items.items())
        return sorted(key + item for key, item in pairs if item)

    def _serialize_function(self, function: FunctionType) -> Iterator[bytes]:
        codes = list(_iterate_code_objects(function.__code__))
        constants = [
            constant
            for code in codes
            for constant in code.co_consts
            if not isinstance(constant, CodeType)
        ]
        bytecode = self.hash_value([[code.co_code, code.co_names] for code in codes] + constants)
        self.bytecode.update(bytecode)
        yield _read_source(function.__code__) or bytecode
        names = sorted({name for code in codes for name in code.co_names} - {"__file__"})
        values = {name: function.__globals__.get(name, sys.modules.get(name)) for name in names}
        for name, cell in zip(codes[0].co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is empty.
                values[name] = cell.cell_contents
        modules = [value for value in values.values() if isinstance(value, ModuleType)]
        for module in modules:  # The loop also visits the submodules that it appends.
            attributes = vars(module) if self._is_user_module(module.__name__) else {}
            for name in filter(attributes.__contains__, names):
                values[f"{module.__name__}.{name}"] = item = attributes[name]
                if isinstance(item, ModuleType) and item not in modules:
                    modules.append(item)
        yield self.hash_value([values, function.__defaults__, function.__kwdefaults__])

    def _serialize_class(self, cls: type) -> Iterator[bytes]:
        if not self._is_user_module(cls.__module__):
            yield self.hash_value(cls.__name__)
        for base in cls.__mro__:
            if self._is_user_module(base.__module__):
                attributes = {
                    name: value
                    for name, value in vars(base).items()
                    if self._is_user_attribute(name, value)
                }
                yield from self._serialize_items(attributes)

    def _serialize_object(self, value: Any) -> Iterator[bytes]:
        if self._is_user_module(type(value).__module__):
            yield self.hash_value([type(value), object.__getstate__(value)])  # Includes slots.
        else:
            yield self.hash_value(_list_third_party_arrays(value))
        for library_type, names in _CONTENT_ATTRIBUTES.items():
            if isinstance(value, library_type):
                yield self.hash_value([getattr(value, name, None) for name in names])
                return
        if not jax.tree_util.all_leaves([value]):
            yield self.hash_value(jax.tree.leaves(value))
        elif callable(value):
            yield self.hash_value(getattr(value, "__wrapped__", getattr(value, "__name__", None)))

    def _is_user_attribute(self, name: str, value: Any) -> bool:
        """Returns False for what Python, dataclasses or Flax added to a class."""
        if isinstance(function := inspect.unwrap(value), FunctionType):
            is_generated = name.startswith("__") and not _read_source(function.__code__)
            is_generated |= name.startswith("__annotate")
            return self._is_user_function(function) and (name == "__call__" or not is_generated)
        return not name.startswith("__")

    def _is_user_function(self, function: FunctionType) -> bool:
        return self._is_user_module(function.__globals__.get("__name__", ""))

    def _is_user_module(self, name: str) -> bool:
        package = name.partition(".")[0]
        if package in _LIBRARIES:
            return False
        module = sys.modules.get(package)
        location = str(getattr(module, "__file__", None) or getattr(module, "__path__", ""))
        is_installed = "site-packages" in location or "dist-packages" in location
        return package in self._root_packages or not is_installed


def _list_third_party_arrays(root: Any) -> list[Any]:
    """Returns the arrays in an object of a third-party library, such as a fitted model's weights.

    Its other state is ignored, because handles, counters and timestamps differ between launches.
    """
    arrays = []
    pending = [root]
    visited = {}  # By id. The value keeps its id from reuse.
    while pending:
        if id(value := pending.pop()) in visited:
            continue
        visited[id(value)] = value
        package = type(value).__module__.partition(".")[0]
        if isinstance(value, _ARRAY_TYPES):
            arrays.append(value)
        elif isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, _SEQUENCE_TYPES):
            pending += value
        elif package == "torch" and isinstance(value, sys.modules["torch"].Tensor):
            with contextlib.suppress(TypeError, RuntimeError):  # It is sparse, or has no data.
                arrays.append(value.detach().cpu().double().numpy())
        elif package not in _LIBRARIES and not isinstance(value, type | ModuleType):
            pending.append(object.__getstate__(value))
    return arrays


def _convert_to_numpy(array: Any) -> np.ndarray:
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array)


def _iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code_objects(constant)


def _read_source(code: CodeType) -> bytes:
    """Returns the tokens of a function without its comments, or nothing if it has no source."""
    linecache.checkcache(code.co_filename)  # inspect.getsource would also scan sys.modules.
    if not (lines := linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]):
        return b""
    try:
        text = textwrap.dedent("".join(inspect.getblock(lines)))
    except SyntaxError, tokenize.TokenError:
        return b""
    try:
        tokens = tokenize.generate_tokens(io.StringIO(text).readline)
        return repr(
            [token.string for token in tokens if token.type not in _IGNORED_TOKENS]
        ).encode()
    except SyntaxError, tokenize.TokenError:  # A lambda within a longer statement.
        return text.encode()
