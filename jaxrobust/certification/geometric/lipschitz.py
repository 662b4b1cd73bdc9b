"""TSS's two-level bound on the distance from an interval of the path to its anchor."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.certification.geometric import interpolation_cells
from jaxrobust.certification.geometric.rounding_error import EPSILON, bound_rendering_error
from jaxrobust.certification.geometric.warps import (
    RenderParameters,
    SourceFunction,
    Warp,
    make_visibility_mask,
    render_sample,
)
from jaxrobust.runtime.batching import map_in_batches

# In pixels, within one segment. A source point then reads at most four cells there.
_MAX_DISPLACEMENT = 0.8


class AnchorIntervals(NamedTuple):
    """Ranges of the parameter, each within one piece. All fields have the shape (intervals,).

    Attributes:
        low: The minimum parameter.
        high: The maximum parameter.
        mask_factor: `Piece.mask_factor` for the piece that contains the interval.
        anchor: The parameter at which the interval's samples are rendered.
    """

    low: np.ndarray
    high: np.ndarray
    mask_factor: np.ndarray
    anchor: np.ndarray


def bound_anchor_distances(
    warp: Warp, image: np.ndarray, intervals: AnchorIntervals, subinterval_count: int, disc: bool
) -> np.ndarray:
    """Returns each interval's √M: a bound on the ℓ₂ distance from its images to its anchor's.

    The squared distance f is evaluated at the ends of equal subintervals. It is L-Lipschitz, so on
    a subinterval it is at most the mean of its two end values plus L times half the width.

    Args:
        warp: A curve whose range includes all intervals and anchors.
        image: float32 HWC.
        intervals: The intervals and their anchors.
        subinterval_count: The paper's R.
        disc: Whether only the pixels within the circular mask count.
    """
    rendering_error = bound_rendering_error(warp, image)
    device_image = jnp.asarray(image)
    block_size = interpolation_cells.choose_block_size(image.shape)
    point_count = subinterval_count + 1

    def bound_batch(
        low: np.ndarray, high: np.ndarray, anchor: np.ndarray, segments: np.ndarray
    ) -> np.ndarray:
        points = np.linspace(low, high, point_count, axis=1).astype(np.float32)
        measurements = _measure_intervals(
            warp.component,
            warp.source_function,
            disc,
            min(block_size, point_count),
            device_image,
            (anchor.astype(np.float32), points, segments),
        )
        summation_factor = 1 - (image.size + 16) * EPSILON
        squares, lipschitz = (np.asarray(x, float) / summation_factor for x in measurements)
        # Both the point and the anchor were rounded here, and the anchor is again in each sample.
        squares = (np.sqrt(squares) + 2 * rendering_error) ** 2
        max_mean = (squares[:, 1:] + squares[:, :-1]).max(1) / 2
        max_square = max_mean + lipschitz * (high - low) / subinterval_count / 2
        return np.sqrt(max_square) + rendering_error

    batch_size = max(1, 32 * block_size // point_count)
    segments = _make_anchor_segments(warp, image.shape, intervals)
    bounds = map_in_batches(
        bound_batch, batch_size, intervals.low, intervals.high, intervals.anchor, segments
    )
    if not np.isfinite(bounds).all():
        raise FloatingPointError("The bound on the interpolation error is not finite.")
    return bounds


def _make_anchor_segments(
    warp: Warp, shape: tuple[int, ...], intervals: AnchorIntervals
) -> np.ndarray:
    """Returns (intervals, segments, 6) `Segment` fields that cover each interval and its anchor.

    The Lipschitz constant is a maximum over all cells between the anchor and the interval's ends.
    """
    start = np.minimum(intervals.low, intervals.anchor)
    stop = np.maximum(intervals.high, intervals.anchor)
    max_radius = interpolation_cells.compute_pixel_radii(shape).max()
    max_speed = max_radius * intervals.mask_factor * warp.bound_derivatives(start)[0]
    segment_count = 1 + int((max_speed * (stop - start)).max() / _MAX_DISPLACEMENT)
    edges = np.linspace(start, stop, segment_count + 1, axis=1)
    return interpolation_cells.make_segments(
        warp, shape, edges[:, :-1], edges[:, 1:], intervals.mask_factor[:, None]
    )


@jax.jit(static_argnums=(0, 1, 2, 3))
def _measure_intervals(
    component: str,
    source_function: SourceFunction,
    disc: bool,
    block_size: int,
    image: jax.Array,
    intervals: tuple[jax.Array, ...],
) -> tuple[jax.Array, jax.Array]:
    """Returns each interval's f at its points, and its Lipschitz constant L = 2√2 Σ speed·V·Δ.

    V is the range of the values that a pixel can read, and Δ the largest range within one cell.

    Args:
        component: The threat component of the warp: "rotation" or "scaling".
        source_function: The warp's map from a parameter to source coordinates.
        disc: Whether only the pixels within the circular mask count.
        block_size: The number of points to render at once.
        image: float32 HWC.
        intervals: The anchor, points and `Segment` fields of each interval.
    """
    corners = jnp.stack(interpolation_cells.get_cell_corners(image))
    cell_max = corners.max(0)
    cell_min = corners.min(0)
    table = jnp.stack([cell_max, -cell_min, cell_max - cell_min], axis=2)
    radii = interpolation_cells.compute_pixel_radii(image.shape)

    def update_maxima(maxima: jax.Array, fields: jax.Array) -> tuple[jax.Array, None]:
        segment = interpolation_cells.Segment(*fields)
        max_offset = segment.bound_offset(radii)
        sources = source_function(image.shape, segment.middle)
        cells = interpolation_cells.iterate_reachable_cells(table, sources, max_offset[..., 0])
        for cell, _, _ in cells:
            maxima = jnp.maximum(maxima, cell)
        return jnp.where(max_offset[..., None] < 0.5, maxima, jnp.inf), None

    def measure_interval(interval: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        anchor, points, segments = interval
        first_segment = interpolation_cells.Segment(*segments[0])
        is_visible = make_visibility_mask(image.shape, first_segment.mask_factor, disc)

        def render_image(parameter: jax.Array) -> jax.Array:
            row = jnp.stack(RenderParameters(parameter, first_segment.mask_factor, jnp.float32(0)))
            return render_sample(component, None, False, image, row)

        anchor_image = render_image(anchor)

        def compute_squared_distance(parameter: jax.Array) -> jax.Array:
            return jnp.where(is_visible, (render_image(parameter) - anchor_image) ** 2, 0).sum()

        squares = jax.lax.map(compute_squared_distance, points, batch_size=block_size)
        zeros = jnp.zeros((*image.shape[:2], *table.shape[2:]), jnp.float32)
        maxima, _ = jax.lax.scan(update_maxima, zeros, segments)
        max_value, negated_min_value, max_cell_range = jnp.moveaxis(maxima, 2, 0)
        terms = radii * first_segment.max_speed * (max_value + negated_min_value) * max_cell_range
        return squares, 2 * math.sqrt(2) * jnp.where(is_visible, terms, 0).sum()

    return jax.lax.map(measure_interval, intervals)
