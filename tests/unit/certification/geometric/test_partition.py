"""Each cell's wealth is a supermartingale under the highest vote rates that its null allows."""

import math

import numpy as np
import pytest
from scipy import special

from jaxrobust.certification.betting import Wealth
from jaxrobust.certification.geometric.arc_length import ArcLengthBound
from jaxrobust.certification.geometric.partition import (
    CELL_LENGTH,
    NEIGHBOR_COUNT,
    bound_neighbor_shifts,
    partition_arcs,
)
from jaxrobust.certification.geometric.rounding_error import bound_rendering_error
from tests.reference import oracles
from tests.unit.certification.geometric.helpers import (
    BRIGHTNESS_STD,
    PIXEL_STD,
    make_path_method,
    make_straight_arc,
    measure_arcs,
)


def compute_max_mean_factor(cells, shifts, cell, success_rates):
    """Returns the maximum expected factor by which one sample multiplies the wealth of `cell`.

    `success_rates` has an entry for each of `cells`. They belong to the second image of a batch,
    whose first image has much lower caps.
    """
    size = len(cells.is_valid)
    mean_factors = []
    for sampled_cell in np.flatnonzero(cells.is_valid):
        for guess in (0.55, 0.7, 0.9, 0.999, 1 - 1e-9):
            factors = []
            for success in (1, 0):
                wealth = Wealth([size, size], np.stack([shifts / 2, shifts]), 0.001)
                wealth.update(*(np.array([x]) for x in (size + sampled_cell, guess, 1, success)))
                factors.append(math.exp(wealth.log_values[size + cell]))
            rate = success_rates[sampled_cell]
            mean_factors.append(rate * factors[0] + (1 - rate) * factors[1])
    return max(mean_factors)


def compute_max_factor_on_straight_path(bound_shifts, l2=0.0, brightness=0.0, rounding_error=0.0):
    problem = make_path_method(rotation=1, l2=l2, brightness=brightness).problem
    cells = partition_arcs(problem, [make_straight_arc(-1, 1)])
    shifts = bound_shifts(problem, rounding_error)
    valid_cells = np.flatnonzero(cells.is_valid)
    angles, _, band_centres = cells.render_parameters.astype(float).T
    factors = []
    for index in (0, 17, 39):
        for edge in (index, index + 1):  # The attack is on an edge, at the minimum brightness.
            pixel_shifts = abs(angles - (edge / 20 - 1)) + (l2 + rounding_error) / PIXEL_STD
            brightness_shifts = (band_centres + brightness) / BRIGHTNESS_STD
            rates = special.ndtr(np.hypot(pixel_shifts, brightness_shifts))
            factors.append(compute_max_mean_factor(cells, shifts, valid_cells[index], rates))
    return max(factors)


@pytest.mark.parametrize(
    "options",
    [{}, {"l2": 0.1}, {"rounding_error": 0.01}, {"brightness": 0.25, "l2": 0.05}],
    ids=str,
)
def test_wealth_of_true_null_cannot_grow(options):
    assert compute_max_factor_on_straight_path(bound_neighbor_shifts, **options) <= 1 + 1e-12


@pytest.mark.parametrize(
    "mutant",
    [
        lambda *arguments: 0.99 * bound_neighbor_shifts(*arguments),
        lambda *arguments: bound_neighbor_shifts(*arguments) - CELL_LENGTH / 2,
    ],
    ids=["shifts_1_percent_low", "no_half_cell"],
)
def test_wealth_of_true_null_grows_with_mutated_shifts(mutant):
    assert compute_max_factor_on_straight_path(mutant) > 1 + 1e-4


@pytest.mark.numerical
def test_shifts_cover_true_distances_across_scaling_jumps(rng):
    image = np.float32(rng.random((6, 9, 1)))
    problem = make_path_method(shape=image.shape, scaling=(-0.45, 0.1)).problem
    arcs = measure_arcs(ArcLengthBound(problem.curve, image.shape, False), image)
    cells = partition_arcs(problem, arcs)
    shifts = bound_neighbor_shifts(problem, bound_rendering_error(problem.curve, image))
    valid_cells = np.flatnonzero(cells.is_valid)
    sampled_factors = cells.render_parameters[valid_cells, 0]
    samples = np.stack([oracles.scale_image(image, factor).ravel() for factor in sampled_factors])
    jumps = np.array([0.6, 0.75, 1])
    for factor in [0.55, 1.1, *jumps, *(jumps - 1e-9), *rng.uniform(0.55, 1.1, 200)]:
        attacked = oracles.scale_image(image, factor).ravel()
        true_shifts = np.linalg.norm(samples - attacked, axis=1) / PIXEL_STD
        # Some cell must cover this attack: its bound must hold for every sample that it counts.
        covering_distances = []
        for cell in valid_cells[np.argsort(true_shifts)[:3]]:
            is_neighbor = abs(valid_cells - cell) <= NEIGHBOR_COUNT
            bounds = shifts[cell - valid_cells[is_neighbor] + NEIGHBOR_COUNT]
            if (true_shifts[is_neighbor] <= bounds).all():
                covering_distances.append(cells.distance[cell])
        assert min(covering_distances) <= abs(factor - 1) + 1e-12
