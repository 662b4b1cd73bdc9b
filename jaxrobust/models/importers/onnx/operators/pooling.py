"""Pooling of arrays with shape (N, *spatial, C)."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.models.importers.onnx.operators.base import (
    Array,
    Layout,
    Operator,
    UnsupportedGraphError,
    is_floating,
    widen_to_float32,
)
from jaxrobust.models.importers.onnx.operators.windows import Integers, WindowAxis, make_window


def _reduce_window(
    x: Array, identity: Array, combine: Callable, window: list[WindowAxis], ceil_mode: int
) -> Array:
    padding = [
        (axis.padding[0], axis.padding[1] + (axis.compute_overhang() if ceil_mode else 0))
        for axis in window
    ]
    return jax.lax.reduce_window(
        x,
        np.array(identity, x.dtype),
        combine,
        (1, *(axis.size for axis in window), 1),
        (1, *(axis.stride for axis in window), 1),
        ((0, 0), *padding, (0, 0)),
        window_dilation=(1, *(axis.dilation for axis in window), 1),
    )


def _pool_maximum(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    strides: Integers = None,
    dilations: Integers = None,
    pads: Integers = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,  # It applies only to the second output, which is rejected.
) -> Array:
    window = make_window(x.shape[1:-1], kernel_shape, strides, dilations, pads, auto_pad)
    lowest = -np.inf if is_floating(x) else np.iinfo(x.dtype).min
    return _reduce_window(x, lowest, jax.lax.max, window, ceil_mode)


def _count_elements(axis: WindowAxis, output_length: int, includes_padding: int) -> np.ndarray:
    """Returns the number of elements that each window averages, with shape (output_length,)."""
    before, after = axis.padding
    starts = np.arange(output_length) * axis.stride - before
    indices = starts[:, None] + np.arange(axis.size) * axis.dilation
    if includes_padding:
        return (indices < axis.length + after).sum(1)
    return ((indices >= 0) & (indices < axis.length)).sum(1)


def _pool_average(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    strides: Integers = None,
    dilations: Integers = None,
    pads: Integers = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Array:
    window = make_window(x.shape[1:-1], kernel_shape, strides, dilations, pads, auto_pad)
    if (
        ceil_mode
        and count_include_pad
        and any(x.dilation > 1 and x.compute_overhang() for x in window)
    ):
        # ONNX's node test divides by a count that includes the overhang, unlike any undilated one.
        raise UnsupportedGraphError(
            "dilations with ceil_mode=1 and count_include_pad=1 is ambiguous"
        )
    sums = _reduce_window(widen_to_float32(x), 0, jax.lax.add, window, ceil_mode)
    counts = [
        _count_elements(axis, length, count_include_pad)
        for axis, length in zip(window, sums.shape[1:-1], strict=True)
    ]
    divisor = functools.reduce(np.multiply.outer, counts)[..., None]
    return (sums / divisor.astype(sums.dtype)).astype(x.dtype)


def _pool_globally(reduce: Callable[..., Array]) -> Callable[[Array], Array]:
    return lambda x: reduce(x, tuple(range(1, x.ndim - 1)), keepdims=True)


OPERATORS = {
    "AveragePool": Operator(_pool_average, layout=Layout.CHANNELS_LAST),
    "GlobalAveragePool": Operator(_pool_globally(jnp.mean), layout=Layout.CHANNELS_LAST),
    "GlobalMaxPool": Operator(_pool_globally(jnp.max), layout=Layout.CHANNELS_LAST),
    "MaxPool": Operator(_pool_maximum, layout=Layout.CHANNELS_LAST),
}
