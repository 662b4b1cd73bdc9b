"""Wavelet shrinkage by BayesShrink (Chang, Yu and Vetterli, 2000), and its noise estimate.

Along one axis, a level of the transform is a constant matrix, whose rows are the low-pass
coefficients followed by the high-pass ones. The wavelets' matrices are padded with zeros to one
shape, so that a traced index selects among them. Images are HCW here, which needs no transposes.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pywt
from jax import lax
from jax.typing import ArrayLike

from jaxrobust.ops.selection import select_order_statistic
from jaxrobust.runtime.backend import get_profile
from jaxrobust.runtime.sharding import match_varying_axes
from jaxrobust.transforms.constants import NOISE_FLOOR, WAVELETS
from jaxrobust.transforms.validation import check_integers, validate_image

_NORMAL_QUARTILE = 0.6744897501960817
_RGB_TO_YCBCR = np.array(
    [[65.481, 128.553, 24.966], [-37.797, -74.203, 112], [112, -93.786, -18.214]]
)
_YCBCR_OFFSET = np.array([16, 128, 128], np.float32)[:, None]

type _Shifts = tuple[ArrayLike, ArrayLike]  # Circular shifts in rows and columns, each 0 or 1.


class _WaveletLevel(NamedTuple):
    """The matrices of one level along one axis, and the length of a band without its padding."""

    analysis: np.ndarray | jax.Array
    synthesis: np.ndarray | jax.Array
    band_length: np.ndarray | jax.Array


def shrink_wavelets(
    image: jax.Array, wavelet: ArrayLike, soft: ArrayLike, ycbcr: ArrayLike, spin: ArrayLike
) -> jax.Array:
    """Thresholds each detail band b at σ² / √(mean b² − σ²), where σ is the plane's noise estimate.

    A plane without noise is returned unchanged. The gradient holds the thresholds constant.

    Args:
        image: One HWC image.
        wavelet: 0 for db1 (Haar), 1 for db2 or 2 for sym9.
        soft: Whether the coefficients above the threshold shrink by it. If not, they are unchanged.
        ycbcr: Whether the planes of a colour image are Y, Cb and Cr, each scaled to [0, 1].
        spin: Whether to average over circular shifts of 0 and 1 pixels along both axes.
    """
    image = validate_image(image)
    check_integers("wavelet", wavelet, 0, len(WAVELETS) - 1)
    # Under `shard_map`, all that a batched branch reads must vary over the same mesh axes.
    zero = match_varying_axes(jnp.int32(0), image, wavelet, soft, ycbcr, spin)
    planes = image.swapaxes(1, 2) + zero
    wavelet = wavelet + zero
    soft = soft + zero
    converted, inverse_conversion = _convert_color_space(planes, ycbcr)
    row_levels, column_levels = (
        jax.tree.map(
            lambda stack: jnp.asarray(stack)[wavelet], _make_levels(length, min(image.shape[:2]))
        )
        for length in image.shape[:2]
    )
    band_height = len(row_levels[0].analysis) // 2
    band_width = len(column_levels[0].analysis) // 2
    shift_count = jnp.where(spin, 4, 1)

    def compute_padded_band(wavelet_name: str, shifts: _Shifts) -> jax.Array:
        band = _compute_diagonal_band(converted, wavelet_name, shifts)
        _, width, height = band.shape
        return jnp.pad(band, ((0, 0), (0, band_width - width), (0, band_height - height)))

    def compute_shifted_noise(shifts: _Shifts) -> jax.Array:
        branches = [functools.partial(compute_padded_band, name) for name in WAVELETS]
        std = _estimate_band_std(lax.switch(wavelet, branches, shifts))
        variance = jnp.where(std > NOISE_FLOOR, std**2, 0)
        levels = zip(
            _shift_levels(row_levels, shifts[0]),
            _shift_levels(column_levels, shifts[1]),
            strict=True,
        )
        return _compute_removed_noise(converted, list(levels), variance, soft)

    def add_shift(total: jax.Array, index: jax.Array) -> tuple[jax.Array, None]:
        def add_noise() -> jax.Array:
            return total + compute_shifted_noise((index >> 1, index & 1))

        return lax.cond(index < shift_count, add_noise, lambda: total), None

    indices = zero + jnp.arange(4, dtype=jnp.int32)
    if get_profile().batches_transforms:
        noise = jax.vmap(compute_shifted_noise)((indices >> 1, indices & 1))
        total = jnp.where((indices < shift_count)[:, None, None, None], noise, 0).sum(0)
    else:
        total, _ = lax.scan(add_shift, jnp.zeros_like(converted), indices)
    return (planes - _mix_channels(inverse_conversion / shift_count, total)).swapaxes(1, 2)


def estimate_noise_std(image: jax.Array) -> jax.Array:
    """Returns the noise's standard deviation in each channel of the HWC `image`, with shape C.

    It is the median magnitude of the non-zero diagonal db2 coefficients, divided by 0.6745, or 0 if
    none exceeds `NOISE_FLOOR`. It has no gradient.
    """
    return _estimate_band_std(_compute_diagonal_band(image.swapaxes(1, 2), "db2", (0, 0)))


def _estimate_band_std(band: jax.Array) -> jax.Array:
    """Computes `estimate_noise_std` from a diagonal `band`, whose first axis is the channel."""
    magnitudes = abs(band).reshape(len(band), -1)
    # The zeros sort first, so this is twice the rank of the median of the others.
    twice_rank = jnp.sum(magnitudes == 0, 1, jnp.int32) + magnitudes.shape[1] - 1
    lower = select_order_statistic(magnitudes, twice_rank // 2)
    is_larger = magnitudes > lower[:, None]
    is_tied = jnp.sum(~is_larger, 1, jnp.int32) > (twice_rank + 1) // 2
    upper = jnp.where(is_tied, lower, jnp.where(is_larger, magnitudes, jnp.inf).min(1))
    return jnp.where(magnitudes.max(1) > NOISE_FLOOR, (lower + upper) / 2 / _NORMAL_QUARTILE, 0)


def _compute_diagonal_band(planes: jax.Array, wavelet_name: str, shifts: _Shifts) -> jax.Array:
    """Returns the finest diagonal band of the shifted HCW `planes`, as CWH.

    It is filtered tap by tap, as in PyWavelets, so that the same coefficients are exactly zero.
    """
    taps = np.array(pywt.Wavelet(wavelet_name).dec_hi, "f4")
    padding = len(taps) - 1
    band = lax.stop_gradient(planes)
    for shift, axis_order in zip(shifts, ((2, 1, 0), (1, 0, 2)), strict=True):
        period = 2 * len(band)
        indices = (lax.iota(jnp.int32, len(band) + 2 * padding) - padding) % period
        indices = jnp.minimum(indices, period - 1 - indices)  # Symmetric padding.
        padded = jnp.take(band, indices - shift, 0, mode="wrap")
        terms = (tap * padded[len(taps) - k : len(indices) - k : 2] for k, tap in enumerate(taps))
        band = functools.reduce(jnp.add, map(_force_rounding, terms)).transpose(axis_order)
    return band


def _force_rounding(product: jax.Array) -> jax.Array:
    """Returns `product`, and prevents a fused multiply-add, which would skip its rounding."""
    return lax.max(product, np.finfo(np.float32).min)


def _mix_channels(matrix: jax.Array | np.ndarray, planes: jax.Array) -> jax.Array:
    """Returns `matrix @ pixel` for each pixel of the HCW `planes`."""
    terms = (matrix[:, k, None] * planes[:, k, None] for k in range(len(matrix)))
    return functools.reduce(jnp.add, terms, _force_rounding(next(terms)))


def _convert_color_space(planes: jax.Array, ycbcr: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Returns the planes to denoise, and the matrix that converts a change in them back to RGB."""
    identity = jnp.eye(planes.shape[1], dtype=jnp.float32)
    if len(identity) == 1:
        return planes, identity
    converted = _mix_channels(_RGB_TO_YCBCR.astype("f4"), planes) + _YCBCR_OFFSET
    detached = lax.stop_gradient(converted)
    minimum = detached.min(0).min(1, keepdims=True)
    maximum = detached.max(0).max(1, keepdims=True)
    value_range = jnp.where(maximum > minimum, maximum - minimum, 1)
    inverse = value_range.T * np.linalg.inv(_RGB_TO_YCBCR).astype("f4")
    normalized = (converted - minimum) / value_range
    return jnp.where(ycbcr, normalized, planes), jnp.where(ycbcr, inverse, identity)


@functools.cache
def _make_levels(length: int, min_image_size: int) -> tuple[_WaveletLevel, ...]:
    """Returns the levels of an axis, finest first, stacked by wavelet. An unused level is zero.

    Args:
        length: The number of pixels along the axis.
        min_image_size: The smaller of the height and width, which sets the number of levels.
    """
    depths = [max(pywt.dwt_max_level(min_image_size, name) - 3, 1) for name in WAVELETS]
    band_lengths = [length] * len(WAVELETS)
    levels = []
    for depth in range(max(depths)):
        band_matrices = {
            index: np.stack(pywt.dwt(np.eye(band_lengths[index]), name, axis=0))
            for index, name in enumerate(WAVELETS)
            if depth < depths[index]
        }
        max_band_length = max(matrices.shape[1] for matrices in band_matrices.values())
        shape = len(WAVELETS), 2, max_band_length, length
        analysis, synthesis = np.zeros((2, *shape), np.float32)
        for index, matrices in band_matrices.items():
            _, band_length, input_length = matrices.shape
            inverse = pywt.idwt(*np.hsplit(np.eye(2 * band_length), 2), WAVELETS[index])
            inverse = inverse[:, :input_length].reshape(matrices.shape)
            analysis[index, :, :band_length, :input_length] = matrices
            synthesis[index, :, :band_length, :input_length] = inverse
            band_lengths[index] = band_length
        analysis = analysis.reshape(len(WAVELETS), -1, length)
        synthesis = synthesis.reshape(len(WAVELETS), -1, length).swapaxes(1, 2)
        levels.append(_WaveletLevel(analysis, synthesis, np.array(band_lengths, np.float32)))
        length = max_band_length
    return tuple(levels)


def _shift_levels(levels: tuple[_WaveletLevel, ...], shift: ArrayLike) -> tuple[_WaveletLevel, ...]:
    """Returns levels that shift their input circularly by `shift`, 0 or 1, and undo it after."""
    analysis, synthesis, band_length = levels[0]
    analysis = jnp.where(shift, jnp.roll(analysis, -1, 1), analysis)
    synthesis = jnp.where(shift, jnp.roll(synthesis, -1, 0), synthesis)
    return _WaveletLevel(analysis, synthesis, band_length), *levels[1:]


def _compute_removed_noise(
    planes: jax.Array,
    levels: list[tuple[_WaveletLevel, _WaveletLevel]],
    variance: jax.Array,
    soft: ArrayLike,
) -> jax.Array:
    """Returns what thresholding subtracts from the HCW `planes`, whose noise has `variance`."""
    einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)
    (vertical, horizontal), *coarser_levels = levels
    coefficients = einsum("ih,hcw->icw", vertical.analysis, planes)
    coefficients = einsum("icw,jw->icj", coefficients, horizontal.analysis)
    height, channel_count, width = coefficients.shape
    bands = coefficients.reshape(2, height // 2, channel_count, 2, width // 2)
    energy = (lax.stop_gradient(bands) ** 2).sum(1, keepdims=True).sum(4, keepdims=True)
    noise_variance = variance[:, None, None]
    signal_variance = energy / (vertical.band_length * horizontal.band_length) - noise_variance
    threshold = noise_variance / jnp.sqrt(jnp.maximum(signal_variance, np.finfo(np.float32).eps))
    threshold = threshold.at[0, :, :, 0].set(0)  # The approximation band.
    shrinkage = soft * jnp.where(bands < 0, -threshold, threshold)
    removed = jnp.where(abs(bands) < threshold, bands, shrinkage).reshape(coefficients.shape)
    if coarser_levels:
        approximation = coefficients[: height // 2, :, : width // 2]
        coarse_noise = _compute_removed_noise(approximation, coarser_levels, variance, soft)
        removed = lax.dynamic_update_slice(removed, coarse_noise, (0, 0, 0))
    removed = einsum("icj,wj->icw", removed, horizontal.synthesis)
    return einsum("hi,icw->hcw", vertical.synthesis, removed)
