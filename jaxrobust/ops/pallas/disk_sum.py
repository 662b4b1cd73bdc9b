"""Sums a function of each pixel's neighbours over a disk whose radius is traced."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxrobust.ops.pallas.launch import ArraySpec, launch_kernel
from jaxrobust.ops.pallas.threads import Buffer, ThreadGroup, run_loop
from jaxrobust.runtime.batching import ceil_div

_BLOCK_SIZE = 128
_STRIP_HEIGHT = 8  # The pixels of one thread, which share the loops' overhead.


def sum_over_disk(
    term: Callable[..., jax.Array],
    radius: jax.Array,
    padded: Sequence[jax.Array],
    centers: Sequence[jax.Array],
    max_radius: int,
) -> jax.Array:
    """Returns the sum of `term(*neighbors, *centers)` over the disk around each pixel of a plane.

    Args:
        term: An elementwise function of 32-bit values.
        radius: The int32 radius of the disk, at most `max_radius`.
        padded: The planes that the neighbours come from, with a border of `max_radius` pixels.
        centers: Planes that `term` reads at the pixel itself.
        max_radius: The width of the padding.
    """
    height, width = (length - 2 * max_radius for length in padded[0].shape)
    strip_height = min(_STRIP_HEIGHT, height)
    stride = padded[0].shape[1]
    thread_count = ceil_div(height, strip_height) * width
    dtype = jax.eval_shape(term, *(plane[0, 0] for plane in (*padded, *centers))).dtype

    def sum_strip(group: ThreadGroup, radius_buffer: Buffer, *buffers: Buffer) -> None:
        neighbor_buffers = buffers[: len(padded)]
        *center_buffers, output = buffers[len(padded) :]
        radius = group.load(radius_buffer, 0)
        thread = jnp.minimum(group.group_index * _BLOCK_SIZE + group.thread_index, thread_count - 1)
        # The last strip overlaps the one above it, and both store the same sums.
        top = jnp.minimum(lax.div(thread, jnp.int32(width)) * strip_height, height - strip_height)
        column = lax.rem(thread, jnp.int32(width))
        pixel = top * width + column
        rows = range(strip_height)
        center_values = [
            [group.load(x, pixel, row * width) for x in center_buffers] for row in rows
        ]

        def add_disk_row(index: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            row_offset = index - radius
            squared = (radius * radius - row_offset * row_offset).astype(jnp.float32)
            half_width = jnp.sqrt(squared + 0.5).astype(jnp.int32)
            first = (top + max_radius + row_offset) * stride + column + max_radius - half_width

            def add_neighbor(column_offset: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
                source = first + column_offset
                loaded = [
                    [group.load(x, source, row * stride) for x in neighbor_buffers] for row in rows
                ]
                return [totals[row] + term(*loaded[row], *center_values[row]) for row in rows]

            return run_loop(2 * half_width + 1, add_neighbor, totals)

        totals = run_loop(2 * radius + 1, add_disk_row, [group.broadcast(0, dtype)] * strip_height)
        for row in rows:
            group.store(output, pixel, totals[row], offset=row * width)

    (total,) = launch_kernel(
        sum_strip,
        [radius, *padded, *centers],
        [ArraySpec((height, width), dtype)],
        name="disk_sum",
        block_size=_BLOCK_SIZE,
        group_count=ceil_div(thread_count, _BLOCK_SIZE),
    )
    return total
