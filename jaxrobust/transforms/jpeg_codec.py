"""Baseline JPEG with 4:2:0 chroma, as libjpeg codes it, but with a floating-point DCT."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from scipy import fft

from jaxrobust.ops.color_matrix import convert_from_planes, convert_to_planes
from jaxrobust.ops.gradients import clip_with_gradient, straight_through
from jaxrobust.transforms.validation import check_integers, validate_image

# The quantisation tables at quality 50, from Annex K of the standard.
_LUMA_TABLE = np.array(
    [
        [16, 11, 10, 16, 24, 40, 51, 61],
        [12, 12, 14, 19, 26, 58, 60, 55],
        [14, 13, 16, 24, 40, 57, 69, 56],
        [14, 17, 22, 29, 51, 87, 80, 62],
        [18, 22, 37, 56, 68, 109, 103, 77],
        [24, 35, 55, 64, 81, 104, 113, 92],
        [49, 64, 78, 87, 103, 121, 120, 101],
        [72, 92, 95, 98, 112, 100, 103, 99],
    ],
    np.int32,
)
_CHROMA_TABLE = np.full((8, 8), 99, np.int32)
_CHROMA_TABLE[:4, :4] = [[17, 18, 24, 47], [18, 21, 26, 66], [24, 26, 56, 99], [47, 66, 99, 99]]

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
_RGB_TO_YCBCR = np.array(
    [_LUMA_WEIGHTS, ([0, 0, 1] - _LUMA_WEIGHTS) / 1.772, ([1, 0, 0] - _LUMA_WEIGHTS) / 1.402]
)
_DCT = fft.dct(np.eye(8), axis=0, norm="ortho")
_BLOCK_DCT = np.kron(_DCT, _DCT).astype(np.float32)


def jpeg(image: jax.Array, quality: ArrayLike) -> jax.Array:
    """Returns `image` after JPEG encoding and decoding. A single channel is coded as luma.

    Every rounding has derivative 1, so the derivative is the identity, apart from a blur of the
    chroma and the clipping.

    Args:
        image: One HWC image.
        quality: An integer from 1 to 100.
    """
    image = validate_image(image)
    check_integers("quality", quality, 1, 100)
    height, width, channel_count = image.shape
    # The offset keeps rounding error from flooring an exact 8-bit level to the one below.
    levels = _floor_with_gradient(255 * image + 1e-3) - 128
    if channel_count == 1:
        luma = _quantize_blocks(levels[None, ..., 0], _LUMA_TABLE, quality)
        return (luma[0, ..., None] + 128) / 255
    luma, chroma = jnp.split(convert_to_planes(_RGB_TO_YCBCR, levels), [1])
    luma = _quantize_blocks(_floor_with_gradient(luma + 0.5), _LUMA_TABLE, quality)
    chroma = _floor_with_gradient(chroma + 0.499)  # libjpeg rounds chroma's halves down.
    chroma = _quantize_blocks(_downsample_chroma(chroma), _CHROMA_TABLE, quality)
    chroma = _upsample_axis(_upsample_axis(chroma[..., : (width + 1) // 2], 2), 1)
    chroma = _floor_with_gradient(chroma[:, :height, :width] + 0.5)
    levels = convert_from_planes(np.linalg.inv(_RGB_TO_YCBCR), jnp.concatenate([luma, chroma]))
    return (_round_to_levels(levels) + 128) / 255


def _quantize_blocks(planes: jax.Array, table: np.ndarray, quality: ArrayLike) -> jax.Array:
    """Quantises the DCT of every 8×8 block of CHW `planes`, whose levels are centred on zero."""
    padded = _pad_to_multiples(jax.lax.stop_gradient(planes), 8, 8)
    blocks = padded.reshape(-1, 8, padded.shape[2] // 8, 8).swapaxes(1, 2)
    spectrum = jnp.matmul(blocks.reshape(-1, 64), _BLOCK_DCT.T, precision="highest")
    steps = _scale_quantization_table(table, quality).ravel()
    # libjpeg rounds to eighths first, which lowers each threshold by a sixteenth.
    spectrum = jnp.copysign(steps * jnp.floor((abs(spectrum) + 1 / 16) / steps + 0.5), spectrum)
    blocks = jnp.matmul(spectrum, _BLOCK_DCT, precision="highest").reshape(blocks.shape)
    decoded = blocks.swapaxes(1, 2).reshape(padded.shape)[:, : planes.shape[1], : planes.shape[2]]
    return _round_to_levels(straight_through(decoded, planes))


def _scale_quantization_table(table: np.ndarray, quality: ArrayLike) -> jax.Array:
    """Returns the step sizes at `quality`, from `table`'s at quality 50."""
    quality = jnp.clip(jnp.asarray(quality, jnp.int32), 1, 100)
    percent = jnp.where(quality < 50, 5000 // quality, 200 - 2 * quality)
    return jnp.clip((percent * table + 50) // 100, 1, 255).astype(jnp.float32)


def _downsample_chroma(planes: jax.Array) -> jax.Array:
    """Averages 2×2 cells, rounding halves down and up alternately along each row."""
    planes = _pad_to_multiples(planes, 2, 16)
    count, height, width = planes.shape
    even_rows, odd_rows = jnp.unstack(planes.reshape(count, height // 2, 2, width), axis=2)
    row_sums = (even_rows + odd_rows).reshape(count, height // 2, width // 2, 2)
    even_columns, odd_columns = jnp.unstack(row_sums, axis=3)
    bias = 1 + np.arange(width // 2, dtype=np.float32) % 2
    return _floor_with_gradient((even_columns + odd_columns + bias) / 4)


def _upsample_axis(planes: jax.Array, axis: int) -> jax.Array:
    """Doubles `axis`. Each output is ¾ of the nearest input and ¼ of the next nearest."""
    length = planes.shape[axis]
    padded = jnp.pad(planes, [(1, 1) if index == axis else (0, 0) for index in range(3)], "edge")
    neighbors = (jax.lax.slice_in_dim(padded, start, start + length, axis=axis) for start in (0, 2))
    pairs = jnp.stack([0.75 * planes + 0.25 * neighbor for neighbor in neighbors], axis + 1)
    return jax.lax.collapse(pairs, axis, axis + 2)


def _pad_to_multiples(planes: jax.Array, block_height: int, block_width: int) -> jax.Array:
    """Repeats the last row and column of CHW `planes`, up to multiples of the block's size."""
    _, height, width = planes.shape
    return jnp.pad(planes, [(0, 0), (0, -height % block_height), (0, -width % block_width)], "edge")


def _round_to_levels(values: jax.Array) -> jax.Array:
    return clip_with_gradient(_floor_with_gradient(values + 0.5), -128, 127)


def _floor_with_gradient(values: jax.Array) -> jax.Array:
    return straight_through(jnp.floor(values), values)
