"""Normalisation layers and softmax. Statistics are computed in at least float32."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxrobust.models.importers.onnx.operators.base import (
    Array,
    Layout,
    Operator,
    require_supported,
    widen_to_float32,
)
from jaxrobust.models.importers.onnx.operators.shapes import flatten_to_matrix

_FLOAT32_STASH_TYPES = (1,)


def _standardize_values(
    x: Array, axes: tuple[int, ...], epsilon: float
) -> tuple[Array, Array, Array]:
    """Returns `x` with mean 0 and variance 1 over `axes`, its mean, and its inverse std."""
    values = widen_to_float32(x)
    mean = jnp.mean(values, axes, keepdims=True)
    centered = values - mean
    inverse_std = jax.lax.rsqrt(jnp.mean(centered**2, axes, keepdims=True) + epsilon)
    return (centered * inverse_std).astype(x.dtype), mean, inverse_std


def _normalize_batch(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,  # It applies only to training.
    spatial: int = 1,
    training_mode: int = 0,
) -> Array:
    require_supported("spatial", spatial, (1,))
    require_supported("training_mode", training_mode, (0,))
    gain = scale * jax.lax.rsqrt(widen_to_float32(variance) + epsilon)
    return ((x - mean) * gain + bias).astype(x.dtype)


def _normalize_layer(
    x: Array,
    scale: Array,
    bias: Array = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Array, Array, Array]:
    require_supported("stash_type", stash_type, _FLOAT32_STASH_TYPES)
    y, mean, inverse_std = _standardize_values(x, tuple(range(x.ndim)[axis:]), epsilon)
    return y * scale if bias is None else y * scale + bias, mean, inverse_std


def _normalize_root_mean_square(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    require_supported("stash_type", stash_type, _FLOAT32_STASH_TYPES)
    mean_square = jnp.mean(widen_to_float32(x) ** 2, tuple(range(x.ndim)[axis:]), keepdims=True)
    return (x * jax.lax.rsqrt(mean_square + epsilon)).astype(x.dtype) * scale


def _normalize_instance(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    return _standardize_values(x, tuple(range(1, x.ndim - 1)), epsilon)[0] * scale + bias


def _normalize_groups(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int,
) -> Array:
    require_supported("stash_type", stash_type, _FLOAT32_STASH_TYPES)
    group_size = x.shape[-1] // num_groups
    if opset < 21:  # There is one scale and one bias for each group.
        scale = jnp.repeat(scale, group_size)
        bias = jnp.repeat(bias, group_size)
    groups = x.reshape(len(x), -1, num_groups, group_size)
    return _standardize_values(groups, (1, 3), epsilon)[0].reshape(x.shape) * scale + bias


def _normalize_local_response(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    padding = [(0, 0)] * (x.ndim - 1) + [((size - 1) // 2, size // 2)]
    squares = jnp.pad(widen_to_float32(x) ** 2, padding)
    sums = sum(squares[..., offset : offset + x.shape[-1]] for offset in range(size))
    return (x / (bias + alpha / size * sums) ** beta).astype(x.dtype)


def _compute_log_softmax(x: Array, axis: int = -1) -> Array:
    """Unlike JAX's, it does not round the largest log-probability to 0."""
    is_largest = jax.nn.one_hot(x.argmax(axis), x.shape[axis], dtype=bool, axis=axis)
    shifted = x - jnp.where(is_largest, x, 0).sum(axis, keepdims=True)
    return shifted - jnp.log1p(jnp.where(is_largest, 0, jnp.exp(shifted)).sum(axis, keepdims=True))


def _make_softmax(function: Callable[..., Array]) -> Operator:
    def apply_softmax(x: Array, *, axis: int | None = None, opset: int) -> Array:
        values = widen_to_float32(x)
        if opset >= 13:
            return function(values, -1 if axis is None else axis).astype(x.dtype)
        matrix = flatten_to_matrix(values, axis=1 if axis is None else axis)
        return function(matrix).reshape(x.shape).astype(x.dtype)

    return Operator(apply_softmax)


OPERATORS = {
    "BatchNormalization": Operator(_normalize_batch, layout=Layout.CHANNELS_LAST),
    "GroupNormalization": Operator(_normalize_groups, layout=Layout.CHANNELS_LAST),
    "InstanceNormalization": Operator(_normalize_instance, layout=Layout.CHANNELS_LAST),
    "LayerNormalization": Operator(_normalize_layer),
    "LogSoftmax": _make_softmax(_compute_log_softmax),
    "LRN": Operator(_normalize_local_response, layout=Layout.CHANNELS_LAST),
    "RMSNormalization": Operator(_normalize_root_mean_square),
    "Softmax": _make_softmax(jax.nn.softmax),
}
