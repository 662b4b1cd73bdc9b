"""Partitions a measured path into cells of equal length, each with a separate null hypothesis.

Validity depends on this module: step 4 of the path test's proof in docs/certificates.md.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from jaxrobust.certification.clipping import make_error_with_clip_hint
from jaxrobust.certification.geometric.arc_length import Arc
from jaxrobust.certification.geometric.problem import GeometricProblem
from jaxrobust.certification.geometric.warps import RenderParameters

CELL_LENGTH = 0.05  # The maximum, in standard deviations of the pixel noise.
# A sample counts for this many cells in each direction. Its evidence for farther ones is weak.
NEIGHBOR_COUNT = 56
_MAX_CELL_COUNT = 10_000_000
_COLUMN_COUNT = len(RenderParameters._fields)


class Cells(NamedTuple):
    """The cells of every piece and band of brightness, in one row.

    NEIGHBOR_COUNT padding cells separate the runs, so that no sample counts across a jump or for
    another band.

    Attributes:
        is_valid: (cells,) False for padding.
        render_parameters: (cells, 3) the `RenderParameters` of a sample at the cell's centre.
        distance: (cells,) the cell's minimum distance from the identity, in the parameter's units.
    """

    is_valid: np.ndarray
    render_parameters: np.ndarray
    distance: np.ndarray


def count_bands(problem: GeometricProblem) -> int:
    """Returns the number of bands of brightness that are at most `brightness_scale` wide.

    Other widths cost more samples.
    """
    low, high = problem.brightness_range
    if high == low:
        return 1
    return max(1, math.ceil((high - low) / problem.brightness_scale - 1e-9))


def bound_neighbor_shifts(
    problem: GeometricProblem, rounding_error: float | np.ndarray
) -> np.ndarray:
    """Returns the shift from a sample to the farthest attack in each of the cells around it.

    Args:
        problem: The threat and smoothing.
        rounding_error: Bounds the ℓ₂ error of a rendering. A scalar, or shaped (images, 1).

    Returns:
        Standard deviations of the noise, along a last axis of size 2·NEIGHBOR_COUNT + 1.
    """
    offsets = abs(np.arange(-NEIGHBOR_COUNT, NEIGHBOR_COUNT + 1)) + 0.5
    _, half_width = problem.split_brightness(count_bands(problem))
    distances = offsets * CELL_LENGTH * problem.smoothing.pixel + rounding_error
    return problem.bound_shift(distances, half_width)


def check_cell_count(problem: GeometricProblem, cells_per_band: int) -> None:
    """Raises InputError if the cells of all bands would not fit in memory."""
    if (cells_per_band + NEIGHBOR_COUNT) * count_bands(problem) > _MAX_CELL_COUNT:
        raise make_error_with_clip_hint(
            f"The threat spans over {_MAX_CELL_COUNT * CELL_LENGTH:,.0f} standard deviations of "
            f"{problem.smoothing}, which is the limit. Use more noise or a smaller threat.",
            problem.threat,
        )


def partition_arcs(problem: GeometricProblem, arcs: list[Arc]) -> Cells:
    """Returns one image's cells: the fewest equal ones per arc that are within CELL_LENGTH."""
    counts = [1 + int(arc.length[-1] / (CELL_LENGTH * problem.smoothing.pixel)) for arc in arcs]
    band_size = sum(counts) + NEIGHBOR_COUNT * len(arcs)
    check_cell_count(problem, band_size)
    band_centres, _ = problem.split_brightness(count_bands(problem))
    band_count = len(band_centres)
    rows, distance = _allocate_padding(NEIGHBOR_COUNT + band_count * band_size)
    # Each band has the same cells, and each piece is followed by padding.
    band_rows = rows[NEIGHBOR_COUNT:].reshape(band_count, band_size, _COLUMN_COUNT)
    band_distance = distance[NEIGHBOR_COUNT:].reshape(band_count, band_size)
    start = 0
    for arc, count in zip(arcs, counts, strict=True):
        run = slice(start, start + count)
        # Edges and centres alternate.
        positions = np.linspace(0, arc.length[-1], 2 * count + 1)
        parameters = np.interp(positions, arc.length, arc.parameters)
        columns = RenderParameters(parameters[1::2], arc.piece.mask_factor, band_centres[:, None])
        for column, values in enumerate(columns):
            band_rows[:, run, column] = values
        edges = parameters[::2]
        band_distance[:, run] = problem.curve.compute_distance_to_identity(edges[:-1], edges[1:])
        start += count + NEIGHBOR_COUNT
    return Cells(~np.isnan(distance), rows, distance)


def concatenate_cells(image_cells: list[Cells], section_sizes: list[int]) -> Cells:
    """Returns several images' cells in one row, each padded to its entry of `section_sizes`."""
    starts = [0, *itertools.accumulate(section_sizes)]
    rows, distance = _allocate_padding(starts[-1])
    for start, cells in zip(starts[:-1], image_cells, strict=True):
        section = slice(start, start + len(cells.is_valid))
        rows[section] = cells.render_parameters
        distance[section] = cells.distance
    return Cells(~np.isnan(distance), rows, distance)


def _allocate_padding(cell_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the render parameters and distances of `cell_count` padding cells, all NaN."""
    return np.full((cell_count, _COLUMN_COUNT), np.nan, np.float32), np.full(cell_count, np.nan)
