"""The validity of the path test, on simulated votes."""

import contextlib
import math
from typing import NamedTuple

import numpy as np
import pytest
from scipy import special

from jaxrobust.certification.betting import Wealth
from jaxrobust.certification.geometric.arc_length import Arc
from jaxrobust.certification.geometric.partition import bound_neighbor_shifts, partition_arcs
from jaxrobust.certification.result import SelectedClass
from tests.reference import oracles
from tests.unit.certification.geometric.helpers import (
    SELECTED_CLASS,
    make_path_method,
    make_single_image_job,
    make_straight_arc,
)


class WealthUpdate(NamedTuple):
    wealth: Wealth
    cells: np.ndarray
    guesses: np.ndarray
    counts: np.ndarray
    successes: np.ndarray


@pytest.fixture
def updates(monkeypatch):
    """The arguments of every `Wealth.update` call in the test."""
    calls = []
    update = Wealth.update

    def record_update(*arguments):
        calls.append(WealthUpdate(*arguments))
        update(*arguments)

    monkeypatch.setattr(Wealth, "update", record_update)
    return calls


def simulate_batch_job(job, get_votes):
    """Sends `job` the votes `get_votes(position, request)`, and returns its results."""
    votes = None
    while True:
        try:
            requests = job.send(votes)
        except StopIteration as finished:
            return finished.value
        votes = {position: get_votes(position, request) for position, request in requests.items()}


@pytest.mark.parametrize("attack", [-2, 0.5, 1, 2], ids=["low_end", "edge", "jump", "high_end"])
def test_path_method_keeps_false_radius_rate_within_alpha(attack, rng):
    alpha = 0.2
    run_count = 150
    method = make_path_method(alpha, max_draws=3000, rotation=2)
    arcs = [make_straight_arc(-2, 1, mask_factor=0.5), make_straight_arc(1, 2)]

    def get_votes(_, request):
        angles, mask_factors, _ = request.parameters.astype(float).T
        # The other piece has unanimous votes, which must not count across the jump.
        is_attacked_piece = (mask_factors == 0.5) == (attack <= 1)
        rates = np.where(is_attacked_piece, special.ndtr(abs(angles - attack)), 1)
        return rng.random(request.size) < rates

    job = method.test_paths([arcs] * run_count, [0] * run_count, [SELECTED_CLASS] * run_count)
    radii = np.array([x.min_uncertified_distance for x in simulate_batch_job(job, get_votes)])
    assert np.mean(radii > abs(attack) + 1e-9) <= alpha
    assert np.median(radii) > abs(attack) - 0.5


def test_bets_do_not_depend_on_votes_of_their_round(updates):
    """Two runs have equal votes in the first round, and opposite votes in the second."""
    for vote in (0, 1):
        job = make_single_image_job(make_path_method(rotation=20), [make_straight_arc(-20, 20)])
        second_request = job.send(np.ones(next(job).size, int))
        with contextlib.suppress(StopIteration):
            job.send(np.full(second_request.size, vote))
    _, failed_round, _, successful_round = updates
    np.testing.assert_array_equal(failed_round.cells, successful_round.cells)
    np.testing.assert_array_equal(failed_round.guesses, successful_round.guesses)
    np.testing.assert_array_equal(failed_round.counts, successful_round.counts)
    assert failed_round.counts.sum() == successful_round.successes.sum() == second_request.size
    assert failed_round.successes.sum() == 0


class MockImage(NamedTuple):
    arcs: list[Arc]
    rounding_error: float
    selected: SelectedClass
    success_rate: float


THREE_PIECES = [make_straight_arc(-1, 0, 0.5), make_straight_arc(0, 0), make_straight_arc(0, 2)]
CLASS_WITHOUT_VOTES = SelectedClass(0, 1 / 102)
MOCK_IMAGES = [
    MockImage([make_straight_arc(-60, 60)], 0, SelectedClass(0, 0.97), 0.97),
    MockImage(THREE_PIECES, 0.02, SELECTED_CLASS, 0.8),
    MockImage([make_straight_arc(-9, 9)], 0, CLASS_WITHOUT_VOTES, 0),
    MockImage([make_straight_arc(-30, 30)], 0.001, SelectedClass(2, 0.5), 0.55),
    MockImage([make_straight_arc(-40, 7)], 0.05, SELECTED_CLASS, 1),
]


def simulate_mock_images(indices, updates):
    """Returns each image's outcome and requests, and the batch's non-zero log wealths."""
    arcs, errors, classes, rates = zip(*(MOCK_IMAGES[index] for index in indices), strict=True)
    rngs = [np.random.default_rng(index) for index in indices]
    histories = [[] for _ in indices]

    def get_votes(position, request):
        histories[position].append((request.step, request.parameters.tobytes()))
        is_success = rngs[position].random(request.size) < rates[position]
        return np.where(is_success, classes[position].label, 9)

    updates.clear()
    method = make_path_method(max_draws=20_000, rotation=60, brightness=0.15)
    outcomes = simulate_batch_job(method.test_paths(arcs, errors, classes), get_votes)
    log_values = updates[-1].wealth.log_values if updates else np.zeros(0)
    return list(zip(outcomes, histories, strict=True)), log_values[log_values != 0].tolist()


@pytest.mark.parametrize("indices", [[0, 1, 2, 3, 4], [4, 3, 3, 0]], ids=str)
def test_requests_and_wealth_are_bit_identical_in_any_batch(indices, updates):
    results, log_values = simulate_mock_images(indices, updates)
    single_runs = [simulate_mock_images([index], updates) for index in indices]
    assert results == [result for (result,), _ in single_runs]
    assert log_values == [value for _, values in single_runs for value in values]
    assert {outcome.min_uncertified_distance for outcome, _ in results} >= {0, math.inf}


def test_each_sample_is_rendered_and_counted_in_cell_of_its_bet(updates, rng):
    method = make_path_method(rotation=30)
    arcs = [make_straight_arc(-30, 0, mask_factor=0.5), make_straight_arc(0, 30)]

    def is_success(rows):
        return np.rint(rows[:, 0] * 40) % 14 != 1

    _, requests = oracles.simulate_job(make_single_image_job(method, arcs), is_success, rng)
    cells = partition_arcs(method.problem, arcs)
    for request, update in zip(requests, updates, strict=True):
        rows = cells.render_parameters[update.cells]
        assert cells.is_valid[update.cells].all()
        np.testing.assert_array_equal(request.parameters, rows.repeat(update.counts, 0))
        np.testing.assert_array_equal(
            update.successes, np.where(is_success(rows), update.counts, 0)
        )
    assert max(update.counts.max() for update in updates) > 1


def test_caps_include_rounding_error_of_each_image(updates):
    method = make_path_method(max_draws=2000, rotation=2)
    errors = [0.001, 0.03]
    job = method.test_paths([[make_straight_arc(-2, 2)]] * 2, errors, [SELECTED_CLASS] * 2)
    simulate_batch_job(job, lambda _, request: np.ones(request.size, int))
    expected = special.log_ndtr([bound_neighbor_shifts(method.problem, error) for error in errors])
    np.testing.assert_array_equal(updates[0].wealth.caps.log_success, expected)
