"""Convolutions and matrix products. Each runs in the dtype of its second input, the weights."""

import jax
import jax.numpy as jnp

from jaxrobust.models.importers.onnx.operators.base import Array, Layout, Operator
from jaxrobust.models.importers.onnx.operators.windows import Integers, make_window


def _apply_convolution(
    x: Array,
    kernel: Array,
    bias: Array = None,
    *,
    kernel_shape: Integers = None,
    strides: Integers = None,
    dilations: Integers = None,
    pads: Integers = None,
    auto_pad: str = "NOTSET",
    group: int = 1,
) -> Array:
    """Convolves `x` of shape (N, *spatial, C) with `kernel` of shape (O, C / group, *spatial)."""
    sizes = kernel_shape or kernel.shape[2:]
    window = make_window(x.shape[1:-1], sizes, strides, dilations, pads, auto_pad)
    x = jnp.asarray(x, kernel.dtype)
    kernel = jnp.moveaxis(kernel, (0, 1), (-1, -2))
    strides = [axis.stride for axis in window]
    if group == 1 and all(axis.size == 1 and axis.padding == (0, 0) for axis in window):
        x = jax.lax.slice(x, (0,) * x.ndim, x.shape, (1, *strides, 1))
        y = x @ kernel.reshape(kernel.shape[-2:])  # On a CPU, this is faster than a convolution.
    else:
        image_axes = (0, x.ndim - 1, *range(1, x.ndim - 1))
        kernel_axes = (x.ndim - 1, x.ndim - 2, *range(x.ndim - 2))
        y = jax.lax.conv_general_dilated(
            x,
            kernel,
            strides,
            [axis.padding for axis in window],
            rhs_dilation=[axis.dilation for axis in window],
            dimension_numbers=jax.lax.ConvDimensionNumbers(image_axes, kernel_axes, image_axes),
            feature_group_count=group,
        )
    return y if bias is None else y + bias


def _multiply_matrices(a: Array, b: Array) -> Array:
    return jnp.matmul(a.astype(b.dtype), b)


def _multiply_and_add(
    a: Array,
    b: Array,
    c: Array = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    a = a.mT if transA and a.ndim > 1 else a
    product = alpha * _multiply_matrices(a, b.T if transB else b)
    return (product if c is None or beta == 0 else product + beta * c).astype(b.dtype)


OPERATORS = {
    "Conv": Operator(_apply_convolution, layout=Layout.CHANNELS_LAST),
    "Einsum": Operator(lambda *inputs, equation: jnp.einsum(equation, *inputs)),
    "Gemm": Operator(_multiply_and_add),
    "MatMul": Operator(_multiply_matrices),
}
