"""Gaussian blur: with a sampled kernel for BaRT, and in the frequency domain for TSS."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxrobust.ops.elementary import compute_expm1
from jaxrobust.ops.spectral import filter_periodic
from jaxrobust.runtime.backend import get_profile
from jaxrobust.transforms.validation import resolve_static_bound, validate_image


def spectral_blur(image: ArrayLike, variance: ArrayLike, *, wrap: bool = False) -> jax.Array:
    """Returns a Gaussian blur of `image` under which successive variances add up exactly.

    It multiplies each frequency ω by exp(−variance·ω²/2). With a sampled kernel such as
    `gaussian_blur`'s, variances add up only approximately, which no certificate covers.

    Args:
        image: One HWC image.
        variance: The Gaussian's variance, in square pixels.
        wrap: Whether the image continues periodically. If not, it is mirrored about its outermost
            pixels.
    """
    image = validate_image(image)
    for axis in (0, 1):
        lines = jnp.moveaxis(image, axis, -1)
        period = lines if wrap else jnp.concatenate([lines, lines[..., -2:0:-1]], -1)
        frequencies = 2 * np.pi * np.fft.rfftfreq(period.shape[-1])
        # The filter computes only the change, so that a variance of 0 is exactly the identity.
        log_gains = jnp.asarray(variance, jnp.float32) * np.float32(-(frequencies**2) / 2)
        change = filter_periodic(period, compute_expm1(log_gains))
        image += jnp.moveaxis(change[..., : lines.shape[-1]], -1, axis)
    return image


def gaussian_blur(
    image: jax.Array, sigma: ArrayLike, *, max_sigma: float | None = None
) -> jax.Array:
    """Returns `image` convolved with a sampled Gaussian, with its edge values extended.

    The kernel has radius floor(4·sigma + ½) and sums to 1. The gradient holds `sigma` constant.

    Args:
        image: One HWC image.
        sigma: For each channel, the standard deviation in pixels.
        max_sigma: A static upper bound on `sigma`, required if that is traced.
    """
    image = validate_image(image)
    radius = int(4 * resolve_static_bound("max_sigma", max_sigma, sigma) + 0.5)
    sigma = jnp.broadcast_to(jnp.asarray(sigma, jnp.float32), image.shape[2])[:, None]
    offsets = jnp.arange(-radius, radius + 1, dtype=jnp.float32)
    gaussian = jnp.exp(-0.5 * (offsets / jnp.maximum(sigma, 0.1)) ** 2)
    kernel = jnp.where(abs(offsets) <= 4 * sigma + 0.5, gaussian, 0)
    kernel /= kernel.sum(1, keepdims=True)
    # This is `match_varying_axes(planes, kernel)` with another trace, which must not change: runs
    # in format 1 identify user code that calls this function by a hash of its trace.
    planes = jnp.moveaxis(image, 2, 0) + jnp.zeros_like(kernel[:, :1, None])
    if get_profile().batches_transforms:
        vertical, horizontal = (_make_band_matrices(kernel, length) for length in image.shape[:2])
        return jnp.einsum("cih,chw,cjw->ijc", vertical, planes, horizontal, precision="highest")
    for axis in (1, 2):
        planes = _blur_axis(axis, planes, kernel)
    return jnp.moveaxis(planes, 0, 2)


def _make_band_matrices(kernel: jax.Array, length: int) -> jax.Array:
    """Returns the matrix that convolves an axis with each row of `kernel`, extending the edges."""
    output, source, tap = (
        lax.broadcasted_iota(jnp.int32, (length, length, kernel.shape[1]), axis)
        for axis in range(3)
    )
    is_read = jnp.clip(output + tap - kernel.shape[1] // 2, 0, length - 1) == source
    weights = lax.optimization_barrier(lax.stop_gradient(kernel))[:, None, None]
    return jnp.where(is_read, weights, 0).sum(3)


def _convolve_axis(
    axis: int, planes: jax.Array, kernel: jax.Array, edges: list[jax.Array]
) -> jax.Array:
    """Convolves each plane with its row of `kernel`, padding it with copies of the two `edges`."""
    length = planes.shape[axis]
    tap_count = kernel.shape[1]
    # The barriers keep XLA from rewriting this as a pad, whose bounds it would check at every tap.
    before, after = lax.optimization_barrier([edge.repeat(tap_count // 2, axis) for edge in edges])
    padded = lax.optimization_barrier(jnp.concatenate([before, planes, after], axis))
    terms = (
        kernel[:, tap, None, None] * lax.slice_in_dim(padded, tap, tap + length, axis=axis)
        for tap in range(tap_count)
    )
    return lax.optimization_barrier(functools.reduce(lax.add, terms))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _blur_axis(axis: int, planes: jax.Array, kernel: jax.Array) -> jax.Array:
    edges = [lax.index_in_dim(planes, index, axis) for index in (0, -1)]
    return _convolve_axis(axis, planes, kernel, edges)


def _transpose_blur(axis: int, kernel: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, None]:
    """Computes the VJP as a convolution, far faster than autodiff's padded copy for each tap.

    The two edge pixels also receive the weights of the taps that read the padding.
    """
    length = cotangent.shape[axis]
    radius = kernel.shape[1] // 2
    zero_edge = jnp.zeros_like(lax.index_in_dim(cotangent, 0, axis))
    gradient = _convolve_axis(axis, cotangent, kernel, [zero_edge, zero_edge])
    border_width = min(radius, length)
    # For the pixel at distance k from an edge, the first radius − k taps read the padding.
    padding_weights = jnp.flip(kernel[:, :radius].cumsum(1), 1)[:, :border_width]
    padding_weights = jnp.expand_dims(padding_weights, 3 - axis)
    for edge, start, weights in (
        (0, 0, padding_weights),
        (length - 1, length - border_width, jnp.flip(padding_weights, axis)),
    ):
        border = lax.slice_in_dim(cotangent, start, start + border_width, axis=axis)
        gradient = gradient.at[(slice(None),) * axis + (edge,)].add((weights * border).sum(axis))
    return gradient, None


_blur_axis.defvjp(
    lambda axis, planes, kernel: (_blur_axis(axis, planes, kernel), kernel), _transpose_blur
)
