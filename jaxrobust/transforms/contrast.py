"""Global contrast: histogram equalisation and percentile stretching.

Values whose range is at most `MAX_CONSTANT_RANGE` count as constant, and are returned unchanged.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxrobust.ops.gradients import clip_with_gradient, straight_through
from jaxrobust.ops.selection import select_order_statistic
from jaxrobust.runtime.sharding import match_varying_axes
from jaxrobust.transforms.constants import MAX_CONSTANT_RANGE
from jaxrobust.transforms.validation import resolve_static_bound, validate_image


def equalise_histogram(image: jax.Array, bins: ArrayLike, *, max_bins: int = 256) -> jax.Array:
    """Maps each channel through its cumulative histogram, interpolated between bin centres.

    The gradient holds the bins and their counts constant.

    Args:
        image: One HWC image.
        bins: The number of equal bins between a channel's minimum and its maximum.
        max_bins: A static upper bound on `bins`.
    """
    image = validate_image(image)
    resolve_static_bound("max_bins", max_bins, bins)
    rows = _flatten_channels(image)
    bins = jnp.minimum(jnp.asarray(bins, jnp.float32), max_bins).reshape(-1, 1)
    low, high = lax.stop_gradient((rows.min(1, keepdims=True), rows.max(1, keepdims=True)))
    is_nonconstant, value_range = _measure_range(low, high)
    position = (rows - low) * (bins / value_range)
    table_starts = max_bins * jnp.arange(len(rows), dtype=jnp.int32)[:, None]

    # 8-bit values often lie on a bin edge, so edges are rounded as in NumPy. The barrier prevents
    # multiplication by a reciprocal, and `abs` a fused multiply-add.
    bin_width = value_range / lax.optimization_barrier(jnp.broadcast_to(bins, value_range.shape))
    edge = jnp.round(position)
    bin_indices = jnp.minimum(edge - (rows < abs(edge * bin_width) + low), bins - 1)
    slots = table_starts + bin_indices.astype(jnp.int32)
    counts = jnp.zeros(len(rows) * max_bins, jnp.int32).at[slots.ravel()].add(1)
    cdf = counts.reshape(-1, max_bins).cumsum(1, jnp.int32).ravel() / jnp.float32(rows.shape[1])

    position = clip_with_gradient(position - 0.5, 0, bins - 1)
    lower_bin = position.astype(jnp.int32)
    lower = cdf.take(table_starts + lower_bin, mode="clip")
    upper = cdf.take(table_starts + jnp.minimum(lower_bin + 1, max_bins - 1), mode="clip")
    result = jnp.where(is_nonconstant, lower + (position - lower_bin) * (upper - lower), rows)
    return result.T.reshape(image.shape)


def stretch_contrast(
    image: jax.Array, low: ArrayLike, high: ArrayLike, per_channel: ArrayLike
) -> jax.Array:
    """Maps two percentiles of `image` linearly to 0 and 1, without clipping.

    Args:
        image: One HWC image.
        low: For each channel, the percentile from 0 to 100 that becomes 0.
        high: For each channel, the percentile that becomes 1.
        per_channel: If false, all values are pooled and the first channel's percentiles apply.
    """
    image = validate_image(image)
    rows = _flatten_channels(image)
    percents = jnp.stack([jnp.broadcast_to(jnp.asarray(x, "f4"), len(rows)) for x in (low, high)])
    black_point, white_point = _compute_percentiles(rows, percents, jnp.asarray(per_channel, bool))
    is_nonconstant, value_range = _measure_range(black_point, white_point)
    return (image - jnp.where(is_nonconstant, black_point, 0)) / value_range


def _flatten_channels(image: jax.Array) -> jax.Array:
    """Returns one row of values for each channel, with shape (C, H·W)."""
    return jnp.asarray(image).reshape(-1, image.shape[2]).T


def _measure_range(low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns whether `high` − `low` exceeds `MAX_CONSTANT_RANGE`, and that range, or else 1."""
    is_nonconstant = high - low > MAX_CONSTANT_RANGE
    return is_nonconstant, jnp.where(is_nonconstant, high - low, 1)


def _compute_percentiles(rows: jax.Array, percents: jax.Array, per_channel: jax.Array) -> jax.Array:
    """Returns the (2, C) `percents` of `rows`, interpolated linearly between order statistics.

    The gradient of an order statistic is divided equally among the values that tie with it.
    """
    max_rank = jnp.where(per_channel, np.float32(rows.shape[1] - 1), np.float32(rows.size - 1))
    position = jnp.where(per_channel, percents, percents[:, :1]) / 100 * max_rank
    lower_rank = position.astype(jnp.int32)
    ranks = jnp.concatenate([lower_rank, lower_rank + 1])
    rows = match_varying_axes(rows, max_rank)

    def interpolate_statistics(statistics: jax.Array) -> jax.Array:
        lower, upper = jnp.split(statistics, 2)
        return lower + (position - lower_rank.astype(jnp.float32)) * (upper - lower)

    def select_statistics(group_count: int) -> tuple[jax.Array, jax.Array]:
        statistics = select_order_statistic(rows.reshape(group_count, -1), ranks[:, :group_count])
        statistics = jnp.broadcast_to(statistics, ranks.shape)
        # Outside the branch, XLA would repeat the interpolation for every pixel.
        return statistics, interpolate_statistics(statistics)

    def average_ties(statistic: jax.Array) -> jax.Array:
        is_tied = (rows == statistic[:, None]).astype(jnp.float32)
        total, count = (
            jnp.where(per_channel, x.sum(1), x.sum()) for x in (is_tied * rows, is_tied)
        )
        return total / jnp.maximum(count, 1)

    statistics, percentiles = lax.cond(
        per_channel, lambda: select_statistics(len(rows)), lambda: select_statistics(1)
    )
    tie_means = jnp.stack([average_ties(statistic) for statistic in statistics])
    return straight_through(percentiles, interpolate_statistics(tie_means))
