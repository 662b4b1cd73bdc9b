"""Finds a seam: the connected path of minimum energy from an image's top row to its bottom row.

A CPU processes one row at a time. On an accelerator each sequential step has a fixed latency, so it
merges rows in pairs, and pairs of pairs. Its sums round in another order, which can decide a near
tie differently.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxrobust.runtime.backend import get_profile

# The entry columns of a band of 16 rows. Merging more costs more arithmetic than it saves steps.
_MAX_BAND_WIDTH = 33
_dynamic_slice = functools.partial(lax.dynamic_slice, allow_negative_indices=False)


def find_seam(energy: jax.Array) -> jax.Array:
    """Returns the seam's column in each row of `energy`, whose outer columns must be infinite."""
    if get_profile().batches_transforms:
        return find_seam_by_doubling(energy)
    return find_seam_by_rows(energy)


def find_seam_by_rows(energy: jax.Array) -> jax.Array:
    """Computes `find_seam` by loops with minimal bodies, which XLA runs fastest on a CPU."""
    height, width = energy.shape

    def accumulate_row(row: jax.Array, costs: jax.Array) -> jax.Array:
        above = _dynamic_slice(costs, (row - 1, 0), (1, width))
        min_above = jnp.minimum(jnp.minimum(above[:, :-2], above[:, 1:-1]), above[:, 2:])
        row_costs = _dynamic_slice(costs, (row, 1), (1, width - 2)) + min_above
        return lax.dynamic_update_slice(costs, row_costs, (row, 1), allow_negative_indices=False)

    def backtrack_row(column: jax.Array, row_costs: jax.Array) -> tuple[jax.Array, jax.Array]:
        column += _choose_column_step(*_dynamic_slice(row_costs, (column - 1,), (3,)))
        return column, column

    costs = lax.fori_loop(1, height, accumulate_row, energy)
    return lax.scan(backtrack_row, lax.argmin(costs[-1], 0, jnp.int32), costs, reverse=True)[1]


def find_seam_by_doubling(energy: jax.Array) -> jax.Array:
    """Computes `find_seam` with no loop: about 40 sequential steps for 224 rows, instead of 448."""
    costs = _accumulate_bands(jnp.zeros_like(energy[:1]), energy[:, None].repeat(3, 1))
    # Each row maps the seam's column in the row below to its column in that row. The last row's
    # map is constant.
    columns = jnp.arange(energy.shape[1], dtype=jnp.int32)
    column_maps = columns + _choose_column_step(*_shift_columns(costs, 3))
    column_maps = column_maps.at[-1].set(lax.argmin(costs[-1], 0, jnp.int32))

    def compose_maps(below: jax.Array, above: jax.Array) -> jax.Array:
        return jnp.take_along_axis(above, below, 1, mode="clip")

    return lax.associative_scan(compose_maps, column_maps, reverse=True)[:, 0]


def _choose_column_step(previous: jax.Array, current: jax.Array, following: jax.Array) -> jax.Array:
    """Returns −1, 0 or 1 for the minimum of three adjacent costs. Ties go to the lowest column."""
    return jnp.where(previous <= jnp.minimum(current, following), -1, following < current)


def _accumulate_bands(initial_costs: jax.Array, bands: jax.Array) -> jax.Array:
    """Returns the minimum cost of each column at the end of each band of rows.

    Args:
        initial_costs: The costs in the row above the first band, with shape 1W.
        bands: Entry (i, d, c) is the minimum energy of a path through band i that ends in column
            c, and enters from the d-th of the columns around c.
    """
    band_count, band_width, _ = bands.shape
    if band_count < 2 or band_width >= _MAX_BAND_WIDTH:
        rows = [initial_costs]
        for index in range(band_count):
            rows.append(_propagate_costs(rows[-1], bands[index : index + 1]))
        return jnp.concatenate(rows[1:])
    odd = _accumulate_bands(initial_costs, _merge_bands(bands[:-1:2], bands[1::2]))
    costs_above_even = jnp.concatenate([initial_costs, odd])[: (band_count + 1) // 2]
    even = _propagate_costs(costs_above_even, bands[::2])
    pairs = jnp.stack([even[: len(odd)], odd], 1).reshape(2 * len(odd), -1)
    return jnp.concatenate([pairs, even[len(odd) :]])


def _propagate_costs(costs: jax.Array, bands: jax.Array) -> jax.Array:
    """Returns the costs at the end of each band, from the `costs` in the row above it."""
    return (jnp.stack(_shift_columns(costs, bands.shape[1]), 1) + bands).min(1)


def _merge_bands(upper: jax.Array, lower: jax.Array) -> jax.Array:
    """Returns the bands that consist of each `upper` band followed by its `lower` band."""
    band_width = lower.shape[1]
    path_costs = (
        _pad_with_infinity(shifted + lower[:, entry, None], 1, entry, band_width - 1 - entry)
        for entry, shifted in enumerate(_shift_columns(upper, band_width))
    )
    return functools.reduce(jnp.minimum, path_costs)


def _shift_columns(values: jax.Array, count: int) -> list[jax.Array]:
    """Returns `values` at each of the `count` columns around each column."""
    padded = _pad_with_infinity(values, values.ndim - 1, count // 2, count // 2)
    return [padded[..., start : start + values.shape[-1]] for start in range(count)]


def _pad_with_infinity(values: jax.Array, axis: int, before: int, after: int) -> jax.Array:
    widths = [(before, after, 0) if index == axis else (0, 0, 0) for index in range(values.ndim)]
    return lax.pad(values, jnp.float32(jnp.inf), widths)
