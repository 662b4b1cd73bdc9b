"""Removes minimum-energy vertical seams, with one thread for each column of an image."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxrobust.ops.pallas.launch import MAX_BLOCK_SIZE, ArraySpec, launch_kernel
from jaxrobust.ops.pallas.threads import Buffer, ThreadGroup, run_loop
from jaxrobust.runtime.batching import ceil_div

_BAND_HEIGHT = 16  # A path through one band fits one word, at 2 bits for each row.
_MAX_PATH_WORDS = 2**14  # 64 KiB of shared memory.


def supports_shape(height: int, width: int) -> bool:
    """Returns whether a plane of this shape fits one thread block and its shared memory."""
    return width <= MAX_BLOCK_SIZE and ceil_div(height, _BAND_HEIGHT) * width <= _MAX_PATH_WORDS


def remove_seams(energy: jax.Array, source: jax.Array, count: jax.Array) -> jax.Array:
    """Removes `count` seams from `energy`, one at a time, and returns what is left of `source`.

    What remains of a row moves to the left, and its last value is repeated. The sums and the ties
    are those of `seam_search.find_seam_by_rows`.

    Args:
        energy: A float32 plane whose outer columns are infinite.
        source: An int32 plane of the same shape.
        count: An int32 scalar.
    """
    height, width = energy.shape
    padding = -height % _BAND_HEIGHT
    # Rows of zero energy on top change no cost below them.
    zero_rows = jnp.where(jnp.isinf(energy[:1]), energy[:1], 0).repeat(padding, 0)
    energy = jnp.concatenate([zero_rows, energy])
    source = jnp.pad(source, ((padding, 0), (0, 0)))
    block_size = 128 * ceil_div(width, 128)
    _, carved = launch_kernel(
        functools.partial(_remove_seams, width),
        [energy, source, count],
        [ArraySpec(energy.shape, jnp.float32), ArraySpec(energy.shape, jnp.int32)],
        name="seams",
        block_size=block_size,
        shared=[
            ArraySpec((2 * (block_size + 2),), jnp.float32),
            ArraySpec((2 * (block_size + 2),), jnp.int32),
            ArraySpec((energy.size // _BAND_HEIGHT,), jnp.int32),
            ArraySpec((len(energy),), jnp.int32),
        ],
    )
    return carved[padding:]


def _remove_seams(
    width: int,
    group: ThreadGroup,
    initial_energy: Buffer,
    initial_source: Buffer,
    count: Buffer,
    energy: Buffer,
    source: Buffer,
    costs: Buffer,
    paths: Buffer,
    band_paths: Buffer,
    seam: Buffer,
) -> None:
    """Each pass removes the previous seam while it searches for the next one.

    `costs` and `paths` hold two rows, used in turns so that each image row needs one barrier. A
    path is the column steps that lead up from a pixel to the band above, plus 1, latest row lowest.
    """
    thread = group.thread_index
    band_count = seam.size // _BAND_HEIGHT
    column = jnp.minimum(thread, width - 1)
    is_column = thread < width
    row_stride = group.thread_count + 2

    def copy_inputs(index: jax.Array, in_range: jax.Array, _: None) -> None:
        indices = [
            index + band_row * (energy.size // _BAND_HEIGHT) for band_row in range(_BAND_HEIGHT)
        ]
        for initial, buffer in ((initial_energy, energy), (initial_source, source)):
            for target, value in zip(
                indices, [group.load(initial, x) for x in indices], strict=True
            ):
                group.store(buffer, target, value)

    group.for_each(energy.size // _BAND_HEIGHT, copy_inputs)
    group.for_each(seam.size, lambda row, *_: group.store(seam, row, width))
    for offset in (0, row_stride - 1, row_stride, 2 * row_stride - 1):
        group.store(costs, 0, jnp.inf, thread == 0, offset)
    group.synchronize()

    def accumulate_band(band: jax.Array, cost: jax.Array) -> jax.Array:
        top = band * _BAND_HEIGHT
        rows = range(_BAND_HEIGHT)
        moved = []
        for row in rows:
            kept = jnp.where(column < group.load(seam, top, row), column, column + 1)
            index = top * width + jnp.minimum(kept, width - 1)
            moved.append([group.load(buffer, index, row * width) for buffer in (energy, source)])
        path = group.broadcast(0)
        for row in rows:
            offset = row % 2 * row_stride
            group.store(costs, thread, cost, offset=offset + 1)
            group.store(paths, thread, path, offset=offset + 1)
            group.synchronize()
            previous_cost, next_cost = (group.load(costs, thread, offset + x) for x in (0, 2))
            previous_path, next_path = (group.load(paths, thread, offset + x) for x in (0, 2))
            min_cost = jnp.minimum(cost, next_cost)
            path = jnp.where(next_cost < cost, next_path << 2 | 2, path << 2 | 1)
            path = jnp.where(previous_cost <= min_cost, previous_path << 2, path)
            cost = moved[row][0] + jnp.minimum(previous_cost, min_cost)
        for row in rows:
            for buffer, value in zip((energy, source), moved[row], strict=True):
                group.store(buffer, top * width + column, value, is_column, row * width)
        group.store(band_paths, band * width + column, path, is_column)
        return cost

    def backtrack_band(index: jax.Array, seam_column: jax.Array) -> jax.Array:
        band = band_count - 1 - index
        path = group.load(band_paths, band * width + seam_column)
        for row in reversed(range(_BAND_HEIGHT)):
            group.store(seam, band * _BAND_HEIGHT, seam_column, thread == 0, row)
            seam_column = seam_column + (path & 3) - 1
            path = path >> 2
        return jnp.minimum(jnp.maximum(seam_column, 0), width - 1)

    def run_pass(*_: object) -> None:
        cost = run_loop(band_count, accumulate_band, group.broadcast(0, jnp.float32))
        (min_cost,) = group.reduce(lax.min, cost)
        (end,) = group.reduce(lax.min, jnp.where(cost == min_cost, column, width - 1))
        run_loop(band_count, backtrack_band, end)
        group.synchronize()

    run_loop(group.load(count, 0) + 1, run_pass)
