"""Contrast-limited adaptive histogram equalisation, as in `skimage.exposure.equalize_adapthist`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxrobust.ops.gradients import clip_with_gradient, straight_through
from jaxrobust.ops.histogram import BIN_COUNT, AxisTiling, compute_tile_tables
from jaxrobust.ops.integers import floor_divide, gather_flat
from jaxrobust.transforms.constants import MAX_CONSTANT_RANGE
from jaxrobust.transforms.validation import resolve_static_bound, validate_image

_MAX_LEVEL = 16383  # scikit-image rescales each plane to 14-bit levels.
_BIN_WIDTH = 65  # In 14-bit levels.
_DERIVATIVE_RADIUS = 8  # The derivative is averaged over this many bins below and above.


def clahe(
    image: jax.Array,
    tile_height: ArrayLike,
    tile_width: ArrayLike,
    clip_limit: ArrayLike,
    per_channel: ArrayLike,
    *,
    tile_range: tuple[int, int] | None = None,
) -> jax.Array:
    """Equalises each tile, and interpolates the lookup tables of the four tiles around each pixel.

    The true derivative is zero. The gradient holds the tables constant, and uses their mean
    derivative over the 17 bins around a pixel's bin. A constant plane is returned unchanged.

    Args:
        image: One HWC image.
        tile_height: For each channel, in pixels.
        tile_width: For each channel, in pixels.
        clip_limit: For each channel, the maximum fraction of a tile's pixels in one of its 256
            bins. 0 means no limit.
        per_channel: If false, only HSV's value is equalised, with the first channel's parameters.
        tile_range: Static lower and upper bounds on `tile_height` and `tile_width`, required if
            those are traced.
    """
    image = validate_image(image)
    tile_sizes = tile_height, tile_width
    if tile_range is None:
        max_tile_size = max(resolve_static_bound("tile_range", None, size) for size in tile_sizes)
        min_tile_size = min(np.min(size) for size in tile_sizes)
        tile_range = int(min_tile_size), int(max_tile_size)
    planes = jnp.moveaxis(image, 2, 0)
    per_channel = jnp.logical_or(per_channel, len(planes) == 1)

    def broadcast_to_planes(parameter: ArrayLike, dtype: str) -> jax.Array:
        values = jnp.broadcast_to(jnp.asarray(parameter, dtype), len(planes))
        return jnp.where(per_channel, values, values[0])[:, None]

    rows, columns = (
        AxisTiling(length, jnp.clip(broadcast_to_planes(size, "i4"), *tile_range), *tile_range)
        for length, size in zip(image.shape[:2], tile_sizes, strict=True)
    )
    value = planes.max(0)
    inputs = jnp.where(per_channel, planes, value)
    bins, level_range = _assign_bins(inputs)
    result, derivative = _equalise_bins(bins, rows, columns, broadcast_to_planes(clip_limit, "f4"))
    result = straight_through(result, inputs * (derivative * 65535 / jnp.maximum(level_range, 1)))

    # Keeping hue and saturation keeps each channel's ratio to the value. Near black, the gradient
    # of that ratio is bounded.
    difference = value - planes
    relative_difference = straight_through(
        difference / jnp.where(value > 0, value, 1), difference / clip_with_gradient(value, 1 / 255)
    )
    result = jnp.where(per_channel, result, result * (1 - relative_difference))
    return jnp.moveaxis(jnp.where(level_range > 65535 * MAX_CONSTANT_RANGE, result, planes), 0, 2)


def _assign_bins(planes: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each pixel's bin, and each plane's range in 16-bit levels.

    A bin holds 65 rounded 14-bit levels. 8-bit values are often closer to a bin edge than float32
    can resolve, so they are compared with the nearest edge in integers, with halves to even.
    """
    levels, level_range = _subtract_minimum(jnp.round(65535 * lax.stop_gradient(planes)))
    bins_per_level = _MAX_LEVEL / _BIN_WIDTH / jnp.maximum(level_range, 1)
    edge = jnp.round(levels * bins_per_level).astype(jnp.int32)
    scaled_levels = 2 * _MAX_LEVEL * levels.astype(jnp.int32)
    offset_from_edge = scaled_levels - (2 * _BIN_WIDTH * edge - 1) * level_range.astype(jnp.int32)
    return edge - (offset_from_edge < (edge & 1)), level_range


def _equalise_bins(
    bins: jax.Array, rows: AxisTiling, columns: AxisTiling, clip_limit: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the equalised planes, and their smoothed derivative for bins that span [0, 1]."""
    area = (rows.tile_size * columns.tile_size).astype(jnp.float32)
    max_count = jnp.where(clip_limit > 0, jnp.maximum(clip_limit * area, 1), area).astype(jnp.int32)
    tables = compute_tile_tables(bins, rows, columns, max_count)

    tile_rows, row_weights = _find_neighbor_tiles(rows)
    tile_columns, column_weights = _find_neighbor_tiles(columns)
    tile_rows += rows.max_tile_count * jnp.arange(len(bins), dtype=jnp.int32)[:, None]
    ys, xs = np.array([[0, 0, 1, 1], [0, 1, 0, 1]])  # The four tiles around a pixel.
    tiles = tile_rows[ys, :, :, None] * columns.max_tile_count + tile_columns[xs, :, None]
    weights = row_weights[ys, :, :, None] * column_weights[xs, :, None]

    def interpolate_tables(bins: jax.Array) -> jax.Array:
        counts = gather_flat(tables, BIN_COUNT * tiles + bins)
        # The offset keeps rounding error from flooring an exact level to the one below.
        levels = jnp.floor(jnp.minimum(counts * (_MAX_LEVEL / area[..., None]) + 2e-3, _MAX_LEVEL))
        terms = weights * levels
        return terms[0] + terms[1] + terms[2] + terms[3]

    levels, level_range = _subtract_minimum(jnp.floor(interpolate_tables(bins)))
    level_range = jnp.maximum(level_range, 1)
    low = jnp.maximum(bins - _DERIVATIVE_RADIUS, 0)
    high = jnp.minimum(bins + _DERIVATIVE_RADIUS, _MAX_LEVEL // _BIN_WIDTH)
    increase = interpolate_tables(high) - jnp.where(low > 0, interpolate_tables(low - 1), 0)
    increase /= level_range
    equalised = levels / level_range
    return equalised, increase / (high - low + 1).astype(jnp.float32) * (_MAX_LEVEL / _BIN_WIDTH)


def _find_neighbor_tiles(tiling: AxisTiling) -> tuple[jax.Array, jax.Array]:
    """Returns the tiles before and after each position, and their weights, with shape (2, C, n)."""
    shifted = jnp.arange(tiling.length, dtype=jnp.int32) + tiling.tile_size // 2
    after = floor_divide(shifted, tiling.tile_size)
    weight = (shifted - after * tiling.tile_size).astype(jnp.float32) / tiling.tile_size
    tiles = jnp.clip(jnp.stack([after - 1, after]), 0, (tiling.length - 1) // tiling.tile_size)
    return tiles, jnp.stack([1 - weight, weight])


def _subtract_minimum(levels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each plane of `levels` minus its minimum, and its range with shape C11."""
    minimum = levels.min((1, 2), keepdims=True)
    return levels - minimum, levels.max((1, 2), keepdims=True) - minimum
