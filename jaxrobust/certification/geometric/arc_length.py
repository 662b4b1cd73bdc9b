"""An upper bound on the length, in pixel space, of the path of a rotated or scaled image."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrobust.certification.geometric import interpolation_cells, rounding_error
from jaxrobust.certification.geometric.rounding_error import EPSILON
from jaxrobust.certification.geometric.warps import (
    Piece,
    SourceFunction,
    Warp,
    make_visibility_mask,
)
from jaxrobust.runtime import sharding
from jaxrobust.runtime.backend import get_profile
from jaxrobust.runtime.batching import stack_padded_batches

_MAX_IMAGES_PER_DEVICE = 4  # More save little host time, and a short batch is padded.


class Arc(NamedTuple):
    """A measured piece. Two images on it differ in ℓ₂ by at most the difference of their `length`.

    That also holds between the listed parameters, with `length` interpolated linearly.

    Attributes:
        piece: The range of the parameter.
        parameters: (edges,) increasing values that cover the piece.
        length: (edges,) from 0, strictly increasing unless the piece is a single point.
    """

    piece: Piece
    parameters: np.ndarray
    length: np.ndarray


type PendingArcs = Callable[[], list[Arc]]  # Waits for the device, and returns an image's arcs.


class LengthBound(Protocol):
    """Measures one curve for images of one shape.

    Attributes:
        batch_size: The maximum number of images of one `start_batch`.
    """

    batch_size: int

    def start_batch(self, images: np.ndarray) -> list[PendingArcs]:
        """Starts measuring the path of each of the float32 NHWC `images` on the devices."""

    def bound_rounding_error(self, image: np.ndarray, arcs: list[Arc]) -> float:
        """Returns a bound on the ℓ₂ error of a rendering of `image`, whose path is `arcs`."""


class ArcLengthBound:
    """The `LengthBound` of a rotation or scaling.

    Args:
        warp: The curve.
        shape: The images' (height, width, channels).
        disc: Whether only the pixels within the circular mask count.
        max_displacement: How far, in pixels, the fastest source point moves in one segment.
            Shorter segments take longer to measure and give a tighter bound, which saves forward
            passes. The default depends on `shape`.
    """

    def __init__(
        self, warp: Warp, shape: tuple[int, ...], disc: bool, max_displacement: float | None = None
    ) -> None:
        max_displacement = max_displacement or float(np.clip(max(shape[:2]) / 2500, 0.02, 0.3))
        self._warp = warp
        self._shape = shape
        self._disc = disc
        self._pieces = warp.list_pieces(shape)
        self._edges = []
        segments = []
        for piece in self._pieces:
            is_visible = np.asarray(make_visibility_mask(shape, piece.mask_factor, disc))
            radius = interpolation_cells.compute_pixel_radii(shape)[is_visible].max(initial=0)
            edges = warp.split_piece(piece, float(radius), max_displacement)
            self._edges.append(edges)
            mask_factor = np.array(piece.mask_factor)
            segments.append(
                interpolation_cells.make_segments(warp, shape, edges[:-1], edges[1:], mask_factor)
            )
        self._segment_count = sum(map(len, segments))
        self._mesh = sharding.make_local_mesh()
        block_size = interpolation_cells.choose_block_size(shape)
        blocks = stack_padded_batches(np.concatenate(segments), block_size)
        self._segment_blocks = sharding.put_replicated(list(blocks), self._mesh)
        # A device's program does not depend on the device count, and so neither does a length.
        capacity = get_profile().render_block_values // (block_size * math.prod(shape))
        self.batch_size = self._mesh.size * min(max(capacity, 1), _MAX_IMAGES_PER_DEVICE)

    def start_batch(self, images: np.ndarray) -> list[PendingArcs]:
        batch = np.zeros((self.batch_size, *self._shape), np.float32)
        batch[: len(images)] = images
        tables = _compute_cell_gradients(sharding.put_sharded(batch, self._mesh))
        source_function = self._warp.source_function
        pending_blocks = [
            _measure_block(source_function, self._disc, self._mesh, tables, segments)
            for segments in self._segment_blocks
        ]
        for block in pending_blocks:
            block.copy_to_host_async()

        @functools.cache
        def wait_for_squared_speeds() -> np.ndarray:
            sums = [np.asarray(block)[: len(images)].sum(1, float) for block in pending_blocks]
            pending_blocks.clear()
            return np.concatenate(sums, axis=1)[:, : self._segment_count]

        def wait_for_arcs(index: int) -> list[Arc]:
            return self._integrate_speeds(np.sqrt(wait_for_squared_speeds()[index]))

        return [functools.partial(wait_for_arcs, index) for index in range(len(images))]

    def bound_rounding_error(self, image: np.ndarray, arcs: list[Arc]) -> float:
        return rounding_error.bound_rendering_error(self._warp, image)

    def _integrate_speeds(self, speeds: np.ndarray) -> list[Arc]:
        """Returns an arc for each piece, from the speed bounds of all pieces' segments."""
        if not np.isfinite(speeds).all():
            raise FloatingPointError("The bound on the path's speed is not finite.")
        # The factor covers float32 sums along a row. The term covers underflow, and keeps the
        # length increasing where the image is constant.
        speeds = speeds * (1 + (self._shape[1] * self._shape[2] + 16) * EPSILON) + 1e-7
        arcs = []
        start = 0
        for piece, edges in zip(self._pieces, self._edges, strict=True):
            lengths = speeds[start : start + len(edges) - 1] * abs(np.diff(edges))
            arcs.append(Arc(piece, edges, np.concatenate([[0], np.cumsum(lengths)])))
            start += len(lengths)
        return arcs


@jax.jit
@jax.vmap
def _compute_cell_gradients(image: jax.Array) -> jax.Array:
    """Returns each cell's ∂/∂y and ∂/∂x at its top left corner, and ∂²/∂x∂y, along axis 2."""
    y0_x0, y0_x1, y1_x0, y1_x1 = interpolation_cells.get_cell_corners(image)
    gradient_y = y1_x0 - y0_x0
    gradient_x = y0_x1 - y0_x0
    return jnp.stack([gradient_y, gradient_x, y1_x1 - y0_x1 - gradient_y], axis=2)


@jax.jit(static_argnums=(0, 1, 2))
def _measure_block(
    source_function: SourceFunction, disc: bool, mesh: Mesh, tables: jax.Array, segments: jax.Array
) -> jax.Array:
    """Returns `_bound_squared_speeds` of each image's table, as (images, height, segments)."""

    def measure_shard(segments: jax.Array, tables: jax.Array) -> jax.Array:
        # A loop runs the same code for each image, so its position in the batch changes no bit.
        return jax.lax.map(
            lambda table: _bound_squared_speeds(source_function, disc, table, segments).T, tables
        )

    return sharding.shard_over_batch(measure_shard, mesh)(segments, tables)


def _bound_squared_speeds(
    source_function: SourceFunction, disc: bool, table: jax.Array, segments: jax.Array
) -> jax.Array:
    """Returns, for each segment and row of pixels, a bound on the sum of their squared speeds.

    Step 2 of the path test's proof in docs/certificates.md derives the formula.

    Args:
        source_function: The warp's map from a parameter to source coordinates.
        disc: Whether only the pixels within the circular mask count.
        table: One image's `_compute_cell_gradients`.
        segments: (segments, 6) `Segment` fields.
    """
    shape = (table.shape[0] - 3, table.shape[1] - 3, table.shape[3])
    radii = interpolation_cells.compute_pixel_radii(shape)

    def bound_segment(fields: jax.Array) -> jax.Array:
        segment = interpolation_cells.Segment(*fields)
        points, velocity = jax.jvp(
            functools.partial(source_function, shape),
            [segment.middle],
            [jnp.ones_like(segment.middle)],
        )
        velocity_y, velocity_x = (component[..., None] for component in velocity)
        max_offset = segment.bound_offset(radii)
        velocity_change = radii * segment.max_velocity_change
        speed = jnp.zeros(shape, jnp.float32)
        cells = interpolation_cells.iterate_reachable_cells(table, points, max_offset[..., 0])
        for cell, y, x in cells:
            gradient_xy = cell[:, :, 2]
            gradient_y = cell[:, :, 0] + gradient_xy * x
            gradient_x = cell[:, :, 1] + gradient_xy * y
            middle_speed = abs(gradient_y * velocity_y + gradient_x * velocity_x)
            gradient_term = abs(gradient_xy) * max_offset * (abs(velocity_y) + abs(velocity_x))
            velocity_term = (abs(gradient_y) + abs(gradient_x) + abs(gradient_xy)) * velocity_change
            speed = jnp.maximum(speed, middle_speed + gradient_term + velocity_term)
        speed = jnp.where(max_offset < 0.5, speed, jnp.inf)
        is_visible = make_visibility_mask(shape, segment.mask_factor, disc)
        return jnp.where(is_visible, speed**2, 0).sum(axis=(1, 2))

    return jax.vmap(bound_segment)(segments)
