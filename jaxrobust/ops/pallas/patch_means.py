"""The weighted means of non-local means, and their gradient, with one warp for each tile.

A thread holds a strip of one column in registers while it loops over the shifts. A patch's sum is
taken down the strip, and then across the warp by shuffles, so the outer lanes are only a halo.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxrobust.ops.pallas.launch import ArraySpec, launch_kernel
from jaxrobust.ops.pallas.threads import WARP_SIZE, Buffer, ThreadGroup, run_loop
from jaxrobust.runtime.batching import ceil_div

MAX_PATCH_RADIUS = 8  # Beyond it, over half of a warp would be halo.
_BLOCK_SIZE = 128
_STRIP_HEIGHTS = {1: 8, 3: 4}  # By the number of channels, so that a strip fits the registers.

Strip = list[jax.Array]  # One value for each row.


@dataclasses.dataclass(frozen=True)
class PatchLimits:
    """The static bounds on the two radii, and the distance beyond which a weight is 0."""

    max_patch_radius: int
    max_search_radius: int
    cutoff: float

    @property
    def border(self) -> int:
        return self.max_patch_radius + self.max_search_radius


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def average_similar_pixels(
    limits: PatchLimits,
    padded: jax.Array,
    unit: jax.Array,
    patch_radius: jax.Array,
    search_radius: jax.Array,
) -> jax.Array:
    """Returns the CHW means of planes that share their weights.

    Args:
        limits: The static bounds on `patch_radius` and `search_radius`.
        padded: CHW planes, with a border of `limits.border` pixels.
        unit: The sum of squared differences that makes a distance of 1.
        patch_radius: A patch spans the offsets from 1 − this to this, on both axes.
        search_radius: The largest shift along each axis.
    """
    return _compute_means(limits, padded, unit, patch_radius, search_radius)[0]


def _compute_means(limits: PatchLimits, padded: jax.Array, *scalars: jax.Array) -> tuple:
    height, width = (length - 2 * limits.border for length in padded.shape[1:])
    tiling = _WarpTiling(limits, len(padded), height, width)
    planes = tiling.pad_planes(padded, 0)
    outputs = [ArraySpec((count, *planes.shape[1:]), jnp.float32) for count in (len(planes), 1)]
    results = tiling.launch_tiles(_average_strip, "patch_means", [*scalars, planes], outputs)
    rows, columns = (slice(limits.border, limits.border + length) for length in (height, width))
    means, total_weight = (result[:, rows, columns] for result in results)
    return means, (padded, scalars, means, total_weight)


def _transpose_means(limits: PatchLimits, residuals: tuple, cotangent: jax.Array) -> tuple:
    """Visits each pair of pixels once, from the first in row-major order, which may be padding."""
    padded, scalars, means, total_weight = residuals
    _, height, width = means.shape
    margin = limits.max_search_radius
    border = limits.border
    tiling = _WarpTiling(limits, len(padded), height + margin, width + 2 * margin)
    fraction = cotangent / total_weight
    weighted_mean = (fraction * means).sum(0, keepdims=True)
    planes = tiling.pad_planes(padded, margin)
    extended = [tiling.pad_planes(x, margin + border) for x in (fraction, weighted_mean)]
    outputs = [ArraySpec(planes.shape, jnp.float32)]
    inputs = [*scalars, planes, *extended]
    (gradient,) = tiling.launch_tiles(
        _transpose_strip, "patch_means_gradient", inputs, outputs, True
    )
    gradient += extended[0]  # A pixel's weight in its own mean is 1.
    return gradient[:, margin:, margin:][:, : padded.shape[1], : padded.shape[2]], None, None, None


average_similar_pixels.defvjp(_compute_means, _transpose_means)


@dataclasses.dataclass(frozen=True)
class _WarpTiling:
    """Covers `height` × `width` pixels that start `limits.border` pixels inside the planes."""

    limits: PatchLimits
    channel_count: int
    height: int
    width: int

    @property
    def tile_shape(self) -> tuple[int, int]:
        return _STRIP_HEIGHTS[self.channel_count], WARP_SIZE + 1 - 2 * self.limits.max_patch_radius

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.height, self.tile_shape[0]), ceil_div(self.width, self.tile_shape[1])

    @property
    def plane_shape(self) -> tuple[int, ...]:
        pairs = zip(self.grid, self.tile_shape, strict=True)
        return tuple(count * size + 2 * self.limits.border for count, size in pairs)

    def pad_planes(self, planes: jax.Array, before: int) -> jax.Array:
        """Adds `before` zeros at the top and left, and more at the other edges to `plane_shape`."""
        pairs = zip(self.plane_shape, planes.shape[1:], strict=True)
        return jnp.pad(
            planes, [(0, 0), *((before, full - before - length) for full, length in pairs)]
        )

    def launch_tiles(
        self,
        kernel: Callable[..., None],
        name: str,
        inputs: list[jax.Array],
        outputs: list[ArraySpec],
        zero_outputs: bool = False,
    ) -> list[jax.Array]:
        def start_thread(group: ThreadGroup, *buffers: Buffer) -> None:
            kernel(_Thread(self, group, *(group.load(x, 0) for x in buffers[:3])), *buffers[3:])

        return launch_kernel(
            start_thread,
            inputs,
            outputs,
            name=name,
            block_size=_BLOCK_SIZE,
            group_count=ceil_div(self.grid[0] * self.grid[1] * WARP_SIZE, _BLOCK_SIZE),
            zero_outputs=zero_outputs,
        )


class _Thread:
    """One column of a tile.

    Attributes:
        index: The index of its first pixel in a flattened plane.
        rows: The rows of its pixels, relative to the first.
        patch_rows: Those of their patches.
        has_pixels: False in the halo, and in a warp beyond the last tile.
    """

    def __init__(
        self,
        tiling: _WarpTiling,
        group: ThreadGroup,
        unit: jax.Array,
        patch_radius: jax.Array,
        search_radius: jax.Array,
    ) -> None:
        self.group = group
        self.patch_radius = patch_radius
        self.search_radius = search_radius
        self.inverse_unit = 1 / unit
        self.limits = tiling.limits
        self.channels = range(tiling.channel_count)
        tile_height, tile_width = tiling.tile_shape
        row_count, column_count = tiling.grid
        self.stride = tiling.plane_shape[1]
        self.plane_size = tiling.plane_shape[0] * self.stride
        self.rows = range(tile_height)
        self.patch_rows = range(
            1 - self.limits.max_patch_radius, tile_height + self.limits.max_patch_radius
        )

        warp = (group.group_index * _BLOCK_SIZE + group.thread_index) >> 5
        tile = jnp.minimum(warp, row_count * column_count - 1)
        column = (group.thread_index & (WARP_SIZE - 1)) + self.patch_rows.start
        self.has_pixels = (warp == tile) & (column >= 0) & (column < tile_width)
        top = lax.div(tile, jnp.int32(column_count)) * tile_height + self.limits.border
        left = lax.rem(tile, jnp.int32(column_count)) * tile_width + self.limits.border
        self.index = top * self.stride + left + column

    def get_offset(self, channel: int, row: int) -> int:
        return channel * self.plane_size + row * self.stride

    def load_strips(
        self, buffer: Buffer, index: jax.Array, rows: range
    ) -> list[dict[int, jax.Array]]:
        """Returns the values of each plane in `buffer` at `rows` below `index`, by row."""
        return [
            {row: self.group.load(buffer, index, self.get_offset(channel, row)) for row in rows}
            for channel in range(buffer.size // self.plane_size)
        ]

    def get_shifted_index(self, shift_number: jax.Array) -> jax.Array:
        """Returns `index` moved by the shift whose row-major index is `shift_number`."""
        row_shift, column_shift = (
            f(shift_number, 2 * self.search_radius + 1) - self.search_radius
            for f in (lax.div, lax.rem)
        )
        return self.index + row_shift * self.stride + column_shift

    def sum_rows(self, values: dict[int, jax.Array], row: int, sign: int) -> jax.Array:
        """Sums `values` over a patch's row offsets times `sign`. A missing row counts as 0."""
        rings = []
        for ring in range(self.limits.max_patch_radius):
            if pair := [
                values[x] for x in (row - sign * ring, row + sign * (ring + 1)) if x in values
            ]:
                total = functools.reduce(jnp.add, pair)
                rings.append(
                    total * (ring < self.patch_radius).astype(jnp.float32) if ring else total
                )
        return functools.reduce(jnp.add, rings)

    def sum_columns(self, value: jax.Array, sign: int) -> jax.Array:
        """Sums `value` over a patch's column offsets times `sign`, two columns at a time."""
        pair = value + self.group.shuffle(value, sign)
        if self.limits.max_patch_radius == 1:
            return pair
        terms = (
            self.group.shuffle(pair, sign * (1 - self.patch_radius + 2 * x))
            * (x < self.patch_radius).astype(jnp.float32)
            for x in range(self.limits.max_patch_radius)
        )
        return functools.reduce(jnp.add, terms)

    def compute_weights(self, differences: list[dict[int, jax.Array]]) -> Strip:
        """Returns the weights of its pixels, from each channel's differences at `patch_rows`."""
        squares = {
            row: functools.reduce(jnp.add, (x[row] * x[row] for x in differences))
            for row in self.patch_rows
        }
        weights = []
        for row in self.rows:
            distance = self.sum_columns(self.sum_rows(squares, row, 1), 1) * self.inverse_unit
            weight = lax.exp2(distance * -math.log2(math.e))  # One instruction, unlike `exp`.
            weights.append(jnp.where(distance > self.limits.cutoff, 0, weight))
        return weights


def _subtract_strips(first: list[dict], second: list[dict]) -> list[dict[int, jax.Array]]:
    return [{row: x[row] - y[row] for row in x} for x, y in zip(first, second, strict=True)]


def _average_strip(thread: _Thread, planes: Buffer, means: Buffer, total_weight: Buffer) -> None:
    group = thread.group
    rows = thread.rows
    channels = thread.channels
    pixels = thread.load_strips(planes, thread.index, thread.patch_rows)

    def add_shift(shift_number: jax.Array, sums: tuple[list[Strip], Strip]) -> tuple:
        neighbors = thread.load_strips(
            planes, thread.get_shifted_index(shift_number), thread.patch_rows
        )
        differences = _subtract_strips(neighbors, pixels)
        weights = thread.compute_weights(differences)
        changes = [[sums[0][c][r] + weights[r] * differences[c][r] for r in rows] for c in channels]
        return changes, [sums[1][r] + weights[r] for r in rows]

    zeros = [group.broadcast(0, jnp.float32) for _ in rows]
    shift_count = (2 * thread.search_radius + 1) * (2 * thread.search_radius + 1)
    changes, totals = run_loop(shift_count, add_shift, ([zeros for _ in channels], zeros))
    for r in rows:
        group.store(
            total_weight, thread.index, totals[r], thread.has_pixels, thread.get_offset(0, r)
        )
        for c in channels:
            mean = pixels[c][r] + changes[c][r] / totals[r]
            group.store(means, thread.index, mean, thread.has_pixels, thread.get_offset(c, r))


def _transpose_strip(
    thread: _Thread, planes: Buffer, fractions: Buffer, weighted_means: Buffer, gradient: Buffer
) -> None:
    """A pair of pixels passes gradient through its two values, and through its weight.

    `fractions` is the cotangent over the total weight, and `weighted_means` is its product with
    the means, summed over the channels. Both are 0 outside the image.
    """
    group = thread.group
    rows = thread.rows
    patch_rows = thread.patch_rows
    channels = thread.channels
    pixels = thread.load_strips(planes, thread.index, patch_rows)
    pixel_fractions = thread.load_strips(fractions, thread.index, rows)
    (pixel_means,) = thread.load_strips(weighted_means, thread.index, rows)
    pair_count = 2 * thread.search_radius * (thread.search_radius + 1)

    def add_to_gradient(index: jax.Array, value: jax.Array, channel: int, row: int) -> None:
        group.add_atomically(gradient, index, value, value != 0, thread.get_offset(channel, row))

    def add_shift(pair_number: jax.Array, totals: list[dict[int, jax.Array]]) -> list[dict]:
        index = thread.get_shifted_index(pair_count + 1 + pair_number)
        neighbors = thread.load_strips(planes, index, patch_rows)
        neighbor_fractions = thread.load_strips(fractions, index, rows)
        (neighbor_means,) = thread.load_strips(weighted_means, index, rows)
        differences = _subtract_strips(neighbors, pixels)
        weights = [jnp.where(thread.has_pixels, x, 0) for x in thread.compute_weights(differences)]
        d_distances = {}
        for r in rows:
            products = (
                pixel_fractions[c][r] * neighbors[c][r] + neighbor_fractions[c][r] * pixels[c][r]
                for c in channels
            )
            d_weight = functools.reduce(jnp.add, products) - (pixel_means[r] + neighbor_means[r])
            d_distances[r] = thread.sum_columns(
                d_weight * weights[r] * (-2 * thread.inverse_unit), -1
            )
        for r in patch_rows:
            d_square = thread.sum_rows(d_distances, r, -1)
            for c in channels:
                d_neighbor = d_square * differences[c][r]
                totals[c][r] -= d_neighbor
                if r in rows:
                    totals[c][r] += weights[r] * neighbor_fractions[c][r]
                    d_neighbor += weights[r] * pixel_fractions[c][r]
                add_to_gradient(index, d_neighbor, c, r)
        return totals

    zeros = [{r: group.broadcast(0, jnp.float32) for r in patch_rows} for _ in channels]
    for c, totals in enumerate(run_loop(pair_count, add_shift, zeros)):
        for r, total in totals.items():
            add_to_gradient(thread.index, total, c, r)
