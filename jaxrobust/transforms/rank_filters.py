"""Median, mean and bilateral filters on 8-bit levels, as in `skimage.filters.rank`.

Each reads round(255·x) on the disk i² + j² ≤ radius², without the positions outside the image.

Up to rounding, each is the mean of those neighbours whose level is in some interval. The gradient
holds that set constant and ignores the rounding. It costs one more pass over the disk.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxrobust.ops.integers import floor_divide
from jaxrobust.ops.pallas.disk_sum import sum_over_disk
from jaxrobust.ops.pallas.verification import KernelCheck
from jaxrobust.runtime.sharding import match_varying_axes
from jaxrobust.transforms.validation import resolve_static_bound, validate_image

_COUNT_UNIT = 1 << 19  # Added to each level, so that one int32 sum packs a total and a count.
_MAX_PACKED_RADIUS = 25  # The largest radius whose total stays below _COUNT_UNIT.
_KERNEL = KernelCheck("disk sum", lambda x, radius: bilateral_filter(x, radius, 20, 15), 1e-6)


class _Neighborhood(NamedTuple):
    """Each pixel averages the `levels` within `radius` of it that lie in its closed interval."""

    levels: jax.Array  # Shape CHW.
    radius: jax.Array  # Shape C11.
    min_level: jax.Array  # Shape CHW.
    max_level: jax.Array  # Shape CHW.


def median_filter(
    image: jax.Array, radius: ArrayLike, *, max_radius: int | None = None
) -> jax.Array:
    """Returns element floor(N / 2) of the N sorted 8-bit levels in the disk around each pixel.

    The gradient is divided equally among the pixels that tie with the median.

    Args:
        image: One HWC image.
        radius: For each channel, the disk's radius as an integer number of pixels.
        max_radius: A static upper bound on `radius`, required if that is traced.
    """
    image = validate_image(image)
    levels, radius, max_radius = _prepare_inputs(image, radius, max_radius)
    level_dtype: np.dtype = np.dtype(np.uint8)
    count_dtype = np.min_scalar_type((2 * max_radius + 1) ** 2)
    if _KERNEL.is_enabled((*levels.shape[1:], 1), max_radius):
        level_dtype = count_dtype = np.dtype(np.int32)
    ones = _pad_planes(jnp.ones_like(levels, count_dtype), max_radius, 0)
    rank = _sum_neighbors(lambda neighbor: neighbor, radius, max_radius, [ones]) >> 1
    padded = _pad_planes(levels.astype(level_dtype), max_radius, 255)

    def count_if_smaller(neighbor: jax.Array, trial: jax.Array) -> jax.Array:
        return (neighbor < trial).astype(count_dtype)

    def select_bit(prefix: jax.Array, bit: jax.Array) -> tuple[jax.Array, None]:
        trial = prefix | bit
        smaller_count = _sum_neighbors(count_if_smaller, radius, max_radius, [padded], [trial])
        return jnp.where(smaller_count <= rank, trial, prefix), None

    bits = jnp.array([128, 64, 32, 16, 8, 4, 2, 1], level_dtype)
    median = lax.scan(select_bit, jnp.zeros_like(rank, level_dtype), bits)[0].astype(jnp.int32)
    ties = _Neighborhood(levels, radius, median, median)
    _, tie_count = _sum_and_count(ties, max_radius)
    return _make_output_image(image, median, ties, tie_count, max_radius)


def mean_filter(image: jax.Array, radius: ArrayLike, *, max_radius: int | None = None) -> jax.Array:
    """Returns the floor of the mean of the 8-bit levels in the disk around each pixel.

    Args:
        image: One HWC image.
        radius: For each channel, the disk's radius as an integer number of pixels.
        max_radius: A static upper bound on `radius`, required if that is traced.
    """
    image = validate_image(image)
    levels, radius, max_radius = _prepare_inputs(image, radius, max_radius)
    zeros = jnp.zeros_like(levels)
    return _average_neighbors(image, _Neighborhood(levels, radius, zeros, zeros + 255), max_radius)


def bilateral_filter(
    image: jax.Array,
    radius: ArrayLike,
    above: ArrayLike,
    below: ArrayLike,
    *,
    max_radius: int | None = None,
) -> jax.Array:
    """Returns the floor of the mean of the similar 8-bit levels in the disk around each pixel.

    A pixel of level g averages itself and the levels v with g − `below` < v < g + `above`.

    Args:
        image: One HWC image.
        radius: For each channel, the disk's radius as an integer number of pixels.
        above: For each channel, an integer number of levels.
        below: For each channel, an integer number of levels.
        max_radius: A static upper bound on `radius`, required if that is traced.
    """
    image = validate_image(image)
    levels, radius, max_radius = _prepare_inputs(image, radius, max_radius)
    max_increase = jnp.maximum(_reshape_per_plane(above) - 1, 0)
    max_decrease = jnp.maximum(_reshape_per_plane(below) - 1, 0)
    neighborhood = _Neighborhood(levels, radius, levels - max_decrease, levels + max_increase)
    return _average_neighbors(image, neighborhood, max_radius)


def _prepare_inputs(
    image: jax.Array, radius: ArrayLike, max_radius: int | None
) -> tuple[jax.Array, jax.Array, int]:
    """Returns the CHW 8-bit levels, each plane's radius, and the static bound on it."""
    bound = int(resolve_static_bound("max_radius", max_radius, radius))
    levels = jnp.clip(jnp.round(255 * jnp.moveaxis(image, 2, 0)), 0, 255).astype(jnp.int32)
    return levels, jnp.clip(_reshape_per_plane(radius), 0, bound), bound


def _reshape_per_plane(parameter: ArrayLike) -> jax.Array:
    return jnp.asarray(parameter, jnp.int32).reshape(-1, 1, 1)


def _pad_planes(planes: jax.Array, padding: int, value: int) -> jax.Array:
    return jnp.pad(planes, [(0, 0), (padding, padding), (padding, padding)], constant_values=value)


def _sum_neighbors(
    term: Callable[..., jax.Array],
    radius: jax.Array,
    max_radius: int,
    padded: Sequence[jax.Array],
    centers: Sequence[jax.Array] = (),
) -> jax.Array:
    """Returns the sum of `term(*neighbors, *centers)` over the disk around each pixel.

    Args:
        term: An elementwise function.
        radius: Each plane's radius, with shape C11.
        max_radius: The static bound on `radius`.
        padded: CHW arrays with a border of `max_radius` pixels, which are read at each neighbour.
        centers: CHW arrays that are read at the pixel itself.
    """
    plane_count = len(padded[0])
    height, width = (length - 2 * max_radius for length in padded[0].shape[1:])
    if _KERNEL.is_enabled((height, width, 1), max_radius):
        sum_plane = functools.partial(sum_over_disk, term, max_radius=max_radius)
        return jax.vmap(sum_plane)(jnp.broadcast_to(radius.ravel(), plane_count), padded, centers)

    def evaluate_term(row: ArrayLike, column: int) -> jax.Array:
        start = (np.int32(0), jnp.int32(max_radius + row), np.int32(max_radius + column))
        shape = (plane_count, height, width)
        shifted = (lax.dynamic_slice(x, start, shape, allow_negative_indices=False) for x in padded)
        return term(*shifted, *centers)

    def add_disk_row(row: jax.Array, total: jax.Array) -> jax.Array:
        squared_half_width = radius**2 - row**2
        total += jnp.where(squared_half_width >= 0, evaluate_term(row, 0), 0)
        for column in range(1, max_radius + 1):
            is_in_disk = squared_half_width >= column**2
            pair = evaluate_term(row, -column) + evaluate_term(row, column)
            total += jnp.where(is_in_disk, pair, 0)
        return total

    # These zeros have the shape, dtype and varying mesh axes of the loop body's result.
    zeros = jnp.zeros_like(jnp.where(radius > 0, evaluate_term(0, 0), 0))
    return lax.fori_loop(-radius.max(), radius.max() + 1, add_disk_row, zeros)


def _sum_and_count(neighborhood: _Neighborhood, max_radius: int) -> tuple[jax.Array, jax.Array]:
    """Returns the sum and the number of the levels that each pixel averages."""
    levels, radius, min_level, max_level = neighborhood
    packed_levels = _pad_planes(levels + _COUNT_UNIT, max_radius, 0)
    packed_min = min_level + _COUNT_UNIT
    interval_width = (max_level - min_level).astype(jnp.uint32)

    def sum_in_interval(get_summand: Callable[[jax.Array], ArrayLike]) -> jax.Array:
        def mask_summand(neighbor: jax.Array, minimum: jax.Array, width: jax.Array) -> jax.Array:
            is_in_interval = (neighbor - minimum).astype(jnp.uint32) <= width
            return jnp.where(is_in_interval, get_summand(neighbor), 0)

        centers = [packed_min, interval_width]
        return _sum_neighbors(mask_summand, radius, max_radius, [packed_levels], centers)

    if max_radius > _MAX_PACKED_RADIUS:
        total = sum_in_interval(lambda neighbor: neighbor - _COUNT_UNIT)
        return total, sum_in_interval(lambda neighbor: jnp.int32(1))
    packed_sum = sum_in_interval(lambda neighbor: neighbor)
    return packed_sum & (_COUNT_UNIT - 1), packed_sum >> _COUNT_UNIT.bit_length() - 1


def _average_neighbors(image: jax.Array, neighborhood: _Neighborhood, max_radius: int) -> jax.Array:
    total, count = _sum_and_count(neighborhood, max_radius)
    mean = total // count if max_radius > _MAX_PACKED_RADIUS else floor_divide(total, count)
    return _make_output_image(image, mean, neighborhood, count, max_radius)


def _make_output_image(
    image: jax.Array,
    filtered_levels: jax.Array,
    neighborhood: _Neighborhood,
    count: jax.Array,
    max_radius: int,
) -> jax.Array:
    """Returns CHW levels as an HWC image, with the gradient of a mean of `count` neighbours."""
    filtered = filtered_levels.astype(jnp.float32) / 255
    planes = match_varying_axes(jnp.moveaxis(image, 2, 0), filtered)
    filtered = _attach_mean_gradient(max_radius, planes, filtered, neighborhood, count)
    return jnp.moveaxis(filtered, 0, 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attach_mean_gradient(
    max_radius: int,
    planes: jax.Array,
    filtered: jax.Array,
    neighborhood: _Neighborhood,
    count: jax.Array,
) -> jax.Array:
    """Returns `filtered`, and differentiates as the mean of `planes` over `neighborhood`."""
    return filtered


def _transpose_mean(
    max_radius: int, residuals: tuple[_Neighborhood, jax.Array], cotangent: jax.Array
) -> tuple[jax.Array, None, None, None]:
    """Sums cotangent / count over the neighbours whose mean includes each pixel."""
    (levels, radius, min_level, max_level), count = residuals

    def mask_cotangent(
        scaled_cotangent: jax.Array, min_level: jax.Array, max_level: jax.Array, levels: jax.Array
    ) -> jax.Array:
        return jnp.where((min_level <= levels) & (levels <= max_level), scaled_cotangent, 0)

    padded = [_pad_planes(x, max_radius, 0) for x in (cotangent / count, min_level, max_level)]
    return _sum_neighbors(mask_cotangent, radius, max_radius, padded, [levels]), None, None, None


_attach_mean_gradient.defvjp(
    lambda max_radius, planes, filtered, *residuals: (filtered, residuals), _transpose_mean
)
