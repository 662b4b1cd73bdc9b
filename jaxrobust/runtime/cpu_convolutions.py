"""A jaxpr pass that keeps 2-D convolutions and their gradients fast on a CPU.

XLA's CPU compiler transposes a convolution to the layout of its fast kernels, but only outside
loops and branches. Every backward convolution has another layout, so within a loop a network's
gradient would take about eight times as long. This pass does that transposition.

The gradient of a layer's weights is a convolution whose kernel is an entire batch of activations.
It is up to three times faster in slices that fit the processor's cache.

A layer with few channels leaves the majority of a fast kernel's registers idle, so the pass packs
neighbouring output pixels into the channel axis.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrobust.runtime.backend import get_profile
from jaxrobust.runtime.jaxprs import make_call_equation, transform_equations

_NHWC_HWIO = jax.lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))
_SLICE_IMAGES = 16  # Other sizes leave lanes of the vector registers empty.
_MAX_SLICES = 8  # More would slow the compiler.
_VECTOR_LANES = 32
_MAX_LAYER_KERNEL_SIZE = 7  # A larger kernel is treated as a weight gradient's activations.


def rewrite_convolutions[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Returns `function` with the pass applied, whatever the backend profile."""
    return transform_equations(function, lambda equations: list(map(_rewrite_equation, equations)))


def with_fast_convolutions[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Returns `function` with the pass applied if the profile at each call asks for it.

    This is for pure functions that users compile themselves. `runtime.compilation` applies the
    pass to the programs that the library compiles.
    """
    rewritten = rewrite_convolutions(function)

    @functools.wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return (rewritten if get_profile().rewrites_convolutions else function)(*args, **kwargs)

    return wrapped


def _rewrite_equation(equation: Any) -> Any:
    params = equation.params
    is_convolution = equation.primitive is jax.lax.conv_general_dilated_p
    if not is_convolution or len(params["window_strides"]) != 2:
        return equation
    factor = _choose_packing_factor(params, equation.invars[1].aval, equation.outvars[0].aval)
    if params["dimension_numbers"] == _NHWC_HWIO and factor == 1:
        return equation
    replacement = functools.partial(_convolve_transposed, params, factor)
    return make_call_equation(equation, replacement, equation.invars)


def _choose_packing_factor(params: dict[str, Any], kernel: Any, output: Any) -> int:
    """Returns the number of pixels of an output row to compute together."""
    layout = params["dimension_numbers"]
    channels, width = (output.shape[layout.out_spec[axis]] for axis in (1, 3))
    strides = (*params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"])
    is_dense = max(*strides, params["feature_group_count"], params["batch_group_count"]) == 1
    is_spatial = 1 < kernel.shape[layout.rhs_spec[3]] <= _MAX_LAYER_KERNEL_SIZE
    if not (is_dense and kernel.dtype == jnp.float32 and is_spatial):
        return 1
    return next((n for n in (4, 2) if n * channels <= _VECTOR_LANES and not width % n), 1)


def _convolve_transposed(
    params: dict[str, Any], packing_factor: int, inputs: jax.Array, kernel: jax.Array
) -> jax.Array:
    layout = params["dimension_numbers"]
    input_channels = kernel.shape[layout.rhs_spec[1]]
    boundaries = []
    is_weight_gradient = (
        kernel.shape[layout.rhs_spec[2]] > _MAX_LAYER_KERNEL_SIZE
        and params["feature_group_count"] == 1
    )
    if is_weight_gradient and kernel.dtype == jnp.float32:
        size = _SLICE_IMAGES * math.ceil(input_channels / (_SLICE_IMAGES * _MAX_SLICES))
        boundaries = list(range(size, input_channels, size))
    input_slices = jnp.split(inputs, boundaries, layout.lhs_spec[1])
    kernel_slices = jnp.split(kernel, boundaries, layout.rhs_spec[1])
    output = sum(
        _convolve_packed(
            params | {"dimension_numbers": _NHWC_HWIO},
            packing_factor,
            jnp.moveaxis(input_slice, layout.lhs_spec, _NHWC_HWIO.lhs_spec),
            jnp.moveaxis(kernel_slice, layout.rhs_spec, _NHWC_HWIO.rhs_spec),
        )
        for input_slice, kernel_slice in zip(input_slices, kernel_slices, strict=True)
    )
    return jnp.moveaxis(jnp.asarray(output), _NHWC_HWIO.out_spec, layout.out_spec)


def _convolve_packed(
    params: dict[str, Any], factor: int, inputs: jax.Array, kernel: jax.Array
) -> jax.Array:
    if factor == 1:
        return jax.lax.conv_general_dilated_p.bind(inputs, kernel, **params)
    shifted = [
        jnp.pad(kernel, [(0, 0), (n, factor - 1 - n), (0, 0), (0, 0)]) for n in range(factor)
    ]
    output = jax.lax.conv_general_dilated_p.bind(
        inputs, jnp.concatenate(shifted, 3), **params | {"window_strides": (1, factor)}
    )
    return output.reshape(*output.shape[:2], -1, kernel.shape[3])
