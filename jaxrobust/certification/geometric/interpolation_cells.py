"""The cells of the source image that a pixel can read while the parameter varies over a segment.

An interpolation cell is the square between four neighbouring pixels, on which the image is one
bilinear polynomial. Both the speed bound and the paper's Lipschitz constant are maxima over these.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.certification.geometric.rounding_error import bound_source_error
from jaxrobust.certification.geometric.warps import Warp
from jaxrobust.runtime.backend import get_profile
from jaxrobust.transforms import geometric

_BORDER = 2  # Rings of black pixels around the image. The outer ring of cells is entirely black.


class Segment(NamedTuple):
    """A short range of the parameter, and bounds on the motion of source points within it.

    Attributes:
        middle: The parameter at the middle of the range.
        mask_factor: `Piece.mask_factor` for the piece that contains the segment.
        max_displacement: Of a source point from its position at `middle`, per pixel of radius.
        source_error: The rounding error of that position, in pixels.
        max_speed: Of a source point, per pixel of radius.
        max_velocity_change: From the velocity at `middle`, per pixel of radius.
    """

    middle: jax.Array
    mask_factor: jax.Array
    max_displacement: jax.Array
    source_error: jax.Array
    max_speed: jax.Array
    max_velocity_change: jax.Array

    def bound_offset(self, radii: np.ndarray) -> jax.Array:
        """Returns the maximum distance of each source point from its computed middle position."""
        return radii * self.max_displacement + self.source_error


def make_segments(
    warp: Warp, shape: tuple[int, ...], low: np.ndarray, high: np.ndarray, mask_factor: np.ndarray
) -> np.ndarray:
    """Returns the float32 `Segment` fields of each range [`low`, `high`], along a new last axis."""
    middle = ((low + high) / 2).astype(np.float32).astype(float)
    half_width = np.maximum(high - middle, middle - low)
    speed, acceleration = warp.bound_derivatives(np.minimum(low, middle))
    # The second term outweighs the rounding of the velocity and of its product with the gradient.
    velocity_change = acceleration * half_width + 1e-5 * speed
    # Doubling the error also covers rounding in `iterate_reachable_cells`.
    source_error = 2 * bound_source_error(warp, shape)
    fields = middle, mask_factor, speed * half_width, source_error, speed, velocity_change
    return np.stack(np.broadcast_arrays(*fields), axis=-1).astype(np.float32)


def compute_pixel_radii(shape: tuple[int, ...]) -> np.ndarray:
    """Returns each pixel's distance from the centre, with shape HW1."""
    return np.hypot(*geometric.make_center_offsets(shape))[..., None]


def get_cell_corners(image: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Returns every cell's top left, top right, bottom left and bottom right values."""
    padded = jnp.pad(image, ((_BORDER, _BORDER), (_BORDER, _BORDER), (0, 0)))
    return padded[:-1, :-1], padded[:-1, 1:], padded[1:, :-1], padded[1:, 1:]


def iterate_reachable_cells(
    table: jax.Array, points: geometric.Points, max_offset: jax.Array
) -> Iterator[tuple[jax.Array, jax.Array, jax.Array]]:
    """Yields the four cells, often equal, within `max_offset` of each point along both axes.

    Args:
        table: (H + 3, W + 3, ...), with an entry for each cell of `get_cell_corners`.
        points: The HW row and column offsets of the source points from the centre.
        max_offset: HW distances in pixels, each below ½.

    Yields:
        Each point's entry of `table`, and its HW1 y and x offsets from that cell's top left corner.
    """
    candidates = []
    for offset, cell_count in zip(points, table.shape[:2], strict=True):
        position = offset + cell_count / 2
        indices = (
            jnp.clip(jnp.floor(position + step), 0, cell_count - 1)
            for step in (-max_offset, max_offset)
        )
        candidates.append([(index.astype(jnp.int32), position - index) for index in indices])
    flat_table = table.reshape(-1, *table.shape[2:])
    for (row, y), (column, x) in itertools.product(*candidates):
        entry = flat_table.at[row * table.shape[1] + column].get(mode="promise_in_bounds")
        yield entry, y[..., None], x[..., None]


def choose_block_size(shape: tuple[int, ...]) -> int:
    """Returns how many renderings of `shape` a device processes at once."""
    value_count = get_profile().render_block_values
    return int(np.clip(value_count // np.prod(shape), 1, 1024))
