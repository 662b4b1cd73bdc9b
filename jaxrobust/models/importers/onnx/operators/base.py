"""The interface between the interpreter and the operators."""

import enum
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.errors import InputError

Array = Any  # A NumPy array if it is known when the graph is traced, and otherwise a JAX array.


class UnsupportedGraphError(InputError):
    """A valid graph uses an operator, an attribute or a value that is not implemented."""


class Layout(enum.Enum):
    """Where an operator's function expects the channel axis, which ONNX always has at index 1."""

    ONNX = enum.auto()
    CHANNELS_LAST = enum.auto()  # For the first input and for the output.
    ANY = enum.auto()  # The function is elementwise.


class Operator(NamedTuple):
    """The implementation of one ONNX operator.

    Attributes:
        function: Takes the inputs by position, with None for an omitted one, and the attributes by
            their ONNX names. Returns an array, or a tuple for several outputs. An attribute that
            it has no parameter for is rejected. It gets the graph's `opset` and the node's
            `output_count` if it has parameters with those names.
        static_inputs: The indices of the inputs that determine a shape, and so must be NumPy's.
        layout: The position of the channel axis.
    """

    function: Callable[..., Any]
    static_inputs: tuple[int, ...] = ()
    layout: Layout = Layout.ONNX


def get_namespace(*arrays: Array) -> Any:
    """Returns `jax.numpy` if any of `arrays` is JAX's, else NumPy, whose results stay static."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def is_floating(array: Array) -> bool:
    """Returns whether `array` has a floating-point dtype, bfloat16 included."""
    return jnp.issubdtype(array.dtype, jnp.floating)


def widen_to_float32(array: Array) -> Array:
    """Returns `array` in float32 if it has a 16-bit float dtype, and otherwise unchanged."""
    return array.astype(np.float32) if is_floating(array) and array.dtype.itemsize < 4 else array


def list_integers(values: Any) -> list[int]:
    """Returns a static input or an attribute as a flat list."""
    return [int(value) for value in np.ravel(values)]


def require_supported(name: str, value: object, choices: Collection[object]) -> None:
    """Raises UnsupportedGraphError unless the attribute `name` has one of `choices`."""
    if value not in choices:
        raise UnsupportedGraphError(f"{name}={value!r} is not supported")
