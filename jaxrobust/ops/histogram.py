"""The clipped cumulative histograms of CLAHE's tiles, with exactly scikit-image's counts.

Where every bin is limited to a count of 1, as in small tiles, a CPU stores each histogram as a
bitset of 8 words.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrobust.ops.integers import floor_divide, gather_flat
from jaxrobust.ops.mapping import map_rows
from jaxrobust.ops.pallas.histograms import map_histograms
from jaxrobust.ops.pallas.verification import KernelCheck
from jaxrobust.runtime.backend import get_profile
from jaxrobust.runtime.batching import ceil_div

BIN_COUNT = 256
_MAX_BITSET_TILE_SIZE = 10  # In larger tiles, a limit of 1 is too rare to compile a branch for.

type _SweepState = tuple[jax.Array, jax.Array, jax.Array]  # Histograms, first bin, is_running.


@dataclasses.dataclass(frozen=True)
class AxisTiling:
    """The tiles along one axis of an image. Array shapes allow any tile size within the bounds.

    Attributes:
        length: The number of pixels along the axis.
        tile_size: Each plane's tile size in pixels, with shape C1. It may be traced.
        min_tile_size: A static lower bound on `tile_size`.
        max_tile_size: A static upper bound on `tile_size`.
    """

    length: int
    tile_size: jax.Array
    min_tile_size: int
    max_tile_size: int

    @property
    def max_tile_count(self) -> int:
        return ceil_div(self.length, self.min_tile_size)

    def mirror_positions(self, positions: jax.Array) -> jax.Array:
        """Returns `positions` mirrored into [0, `length`), about the first and last pixel."""
        period = max(2 * self.length - 2, 1)
        return jnp.minimum(positions % period, period - positions % period)


def compute_tile_tables(
    bins: jax.Array, rows: AxisTiling, columns: AxisTiling, max_count: jax.Array
) -> jax.Array:
    """Clips each tile's histogram, redistributes the excess to the other bins, and accumulates it.

    Args:
        bins: Each pixel's bin, with shape CHW. The last tiles are completed by mirroring.
        rows: The tiling along the height.
        columns: The tiling along the width.
        max_count: Each plane's limit on the count of a bin, with shape C1.

    Returns:
        The cumulative counts of each (plane, tile row, tile column), with shape (tiles, 8, 32).
    """
    tiles_per_plane = rows.max_tile_count * columns.max_tile_count
    areas = jnp.repeat(rows.tile_size * columns.tile_size, tiles_per_plane)
    max_counts = jnp.repeat(max_count, tiles_per_plane)
    table_dtype = np.min_scalar_type(rows.max_tile_size * columns.max_tile_size)

    def accumulate_histograms() -> jax.Array:
        tables = _clip_and_accumulate(_compute_histograms(bins, rows, columns), max_counts)
        return jnp.minimum(tables, areas[:, None]).astype(table_dtype).reshape(-1, 8, 32)

    def accumulate_bitsets() -> jax.Array:
        words = _redistribute_bitsets(_compute_bitsets(bins, rows, columns), areas).T[..., None]
        word_counts = lax.population_count(words)
        counts_before_word = word_counts.cumsum(1, jnp.uint32) - word_counts
        counts_in_word = lax.population_count(words << 31 - jnp.arange(32, dtype=jnp.uint32))
        return (counts_before_word + counts_in_word).astype(table_dtype)

    max_tile_size = max(rows.max_tile_size, columns.max_tile_size)
    if max_tile_size > _MAX_BITSET_TILE_SIZE or get_profile().batches_transforms:
        return accumulate_histograms()
    return lax.cond(max_count.max() == 1, accumulate_bitsets, accumulate_histograms)


def _compute_histograms(bins: jax.Array, rows: AxisTiling, columns: AxisTiling) -> jax.Array:
    """Returns one row of counts for each tile. A tile that starts outside the image has zeros."""
    tile_count = rows.max_tile_count * columns.max_tile_count

    def get_tile_indices(tiling: AxisTiling) -> jax.Array:
        positions = _make_indices(tiling.length + tiling.max_tile_size - 1)
        tiles = floor_divide(positions, tiling.tile_size)
        return jnp.where(tiles * tiling.tile_size < tiling.length, tiles, tile_count)

    def count_slots(slots: jax.Array) -> jax.Array:
        counts = jnp.zeros(BIN_COUNT * tile_count, jnp.int32)
        return counts.at[slots].add(1, mode="drop", wrap_negative_indices=False)

    padding = [(0, 0), (0, rows.max_tile_size - 1), (0, columns.max_tile_size - 1)]
    padded_bins = jnp.pad(bins, padding, "reflect")
    row_starts = get_tile_indices(rows)[:, :, None] * columns.max_tile_count
    tiles = row_starts + get_tile_indices(columns)[:, None]
    slots = BIN_COUNT * jnp.minimum(tiles, tile_count) + padded_bins
    return map_rows(count_slots, slots).reshape(-1, BIN_COUNT)


def _compute_bitsets(bins: jax.Array, rows: AxisTiling, columns: AxisTiling) -> jax.Array:
    """Returns the set of bins that occur in each tile, as uint32 words with shape (8, tiles)."""

    def get_pixel_positions(tiling: AxisTiling) -> jax.Array:
        """Returns positions by (offset in the tile, plane, tile). Extra offsets repeat the last."""
        offsets = _make_indices(tiling.max_tile_size)[:, None, None]
        offsets = jnp.minimum(offsets, tiling.tile_size - 1)
        tile_starts = tiling.tile_size * _make_indices(tiling.max_tile_count)
        return tiling.mirror_positions(tile_starts + offsets)

    first_rows = _make_indices(len(bins))[:, None] * rows.length
    row_starts = (first_rows + get_pixel_positions(rows)) * columns.length
    pixels = row_starts[:, None, :, :, None] + get_pixel_positions(columns)[:, :, None]
    tile_bins = gather_flat(bins, pixels).reshape(rows.max_tile_size * columns.max_tile_size, 1, -1)
    bits = np.uint32(1) << (tile_bins - 32 * _make_indices(8)[:, None]).astype(jnp.uint32)
    return lax.reduce(bits, np.uint32(0), lax.bitwise_or, (0,))


def _clip_and_accumulate(counts: jax.Array, max_counts: jax.Array) -> jax.Array:
    """Returns the cumulative sums of each row of `counts`, redistributed under its limit."""
    if _KERNEL.is_enabled((20, BIN_COUNT)):
        return map_histograms(_redistribute_counts, counts, max_counts).cumsum(1, jnp.int32)

    def sum_bins(values: jax.Array) -> jax.Array:
        return values.sum(1, jnp.int32, keepdims=True)

    counts = _redistribute_counts(counts, max_counts[:, None], _make_indices(BIN_COUNT), sum_bins)
    return counts.cumsum(1, jnp.int32)


def _redistribute_counts(
    counts: jax.Array,
    max_count: jax.Array,
    bin_index: jax.Array,
    sum_bins: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """Clips `counts` to `max_count`, adds the excess to all bins evenly, and then its remainder.

    It is elementwise except for `sum_bins`, so it also runs as a kernel in `map_histograms`.
    """

    def measure_excess(counts: jax.Array) -> tuple[jax.Array, jax.Array]:
        return area - sum_bins(counts), sum_bins(counts < max_count)

    def increment_bins(counts: jax.Array, first_bin: jax.Array, stride: jax.Array) -> jax.Array:
        offset = bin_index - first_bin
        is_selected = (offset >= 0) & (floor_divide(offset, stride) * stride == offset)
        return counts + (is_selected & (counts < max_count))

    area = sum_bins(counts)
    counts = jnp.minimum(counts, max_count)
    increment = measure_excess(counts)[0] // BIN_COUNT
    # scikit-image also fills the bins that one increment leaves within an increment of the limit.
    counts = jnp.where(counts + 2 * increment >= max_count, max_count, counts + increment)
    return _redistribute_remainder(counts, measure_excess, increment_bins)


def _redistribute_bitsets(words: jax.Array, areas: jax.Array) -> jax.Array:
    """Computes `_redistribute_counts` on bitsets, for a limit of 1 and `areas` below 256."""

    def measure_excess(words: jax.Array) -> tuple[jax.Array, jax.Array]:
        full_bin_count = lax.population_count(words).sum(0, jnp.int32)
        return areas - full_bin_count, BIN_COUNT - full_bin_count

    def increment_bins(words: jax.Array, first_bin: jax.Array, stride: jax.Array) -> jax.Array:
        strided_mask = jnp.ones_like(stride, jnp.uint32)  # Gets every stride-th bit.
        for doubling in range(5):
            strided_mask |= strided_mask << (stride << doubling).astype(jnp.uint32)
        offset = 32 * _make_indices(8)[:, None] - first_bin
        first_bit = floor_divide(jnp.maximum(offset, 0) + stride - 1, stride) * stride - offset
        return words | strided_mask << first_bit.astype(jnp.uint32)

    return _redistribute_remainder(words, measure_excess, increment_bins)


def _redistribute_remainder(
    histograms: jax.Array,
    measure_excess: Callable[[jax.Array], tuple[jax.Array, jax.Array]],
    increment_bins: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
) -> jax.Array:
    """Adds 1 to evenly spaced bins from bin 0, 1, ... until a tile has no excess or is full.

    Args:
        histograms: The tiles' clipped histograms, as counts or as bitsets.
        measure_excess: Returns each tile's excess, and its number of bins below the limit.
        increment_bins: Takes `(histograms, first_bin, stride)`, and adds 1 to those of the bins
            `first_bin::stride` that are below the limit.
    """

    def run_sweep(state: _SweepState) -> _SweepState:
        histograms, first_bin, _ = state
        excess, free_bin_count = measure_excess(histograms)
        stride = jnp.maximum(floor_divide(free_bin_count, jnp.maximum(excess, 1)), 1)
        is_active = (excess > 0) & (free_bin_count > 0)
        histograms = jnp.where(is_active, increment_bins(histograms, first_bin, stride), histograms)
        next_bin = (first_bin + 1) & (BIN_COUNT - 1)
        return histograms, next_bin, is_active.any() if is_active.ndim else is_active

    # Derived from `histograms`, so that under `shard_map` the carry varies over the same axes.
    first_bin = jnp.zeros_like(histograms, jnp.int32, shape=())
    initial_state = histograms, first_bin, first_bin == 0
    return lax.while_loop(lambda state: state[2], run_sweep, initial_state)[0]


def _make_indices(count: int) -> jax.Array:
    return jnp.arange(count, dtype=jnp.int32)


def _probe_redistribution(image: jax.Array) -> jax.Array:
    """Returns the change in one cumulative histogram for each row, under limits of 1, 2, ..."""
    counts = (30 * image**4).astype(jnp.int32)
    tables = _clip_and_accumulate(counts, 1 + _make_indices(len(image)))
    return (tables - counts.cumsum(1)).astype(jnp.float32)


_KERNEL = KernelCheck("histogram redistribution", _probe_redistribution)
