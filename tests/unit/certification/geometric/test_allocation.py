"""The cost of the path test, on simulated votes along a path of 400 σ."""

import math

import pytest
from scipy import special

from tests.reference import oracles
from tests.unit.certification.geometric.helpers import (
    make_path_method,
    make_single_image_job,
    make_straight_arc,
)


def simulate_path(get_success_rate, rng, max_draws=None):
    method = make_path_method(max_draws=max_draws, rotation=200)
    job = make_single_image_job(method, [make_straight_arc(-200, 200)])
    return oracles.simulate_job(job, get_success_rate, rng)


@pytest.mark.parametrize(("success_rate", "max_cost"), [(1, 9), (0.99, 13), (0.9, 45)])
def test_allocator_bounds_samples_per_sigma_of_length(success_rate, max_cost, rng):
    outcome, requests = simulate_path(lambda _: success_rate, rng)
    assert outcome.min_uncertified_distance == math.inf
    assert 7.2 * 400 < outcome.sample_count < max_cost * 400
    assert outcome.sample_count == sum(request.size for request in requests)
    steps = [request.step for request in requests]
    assert len(set(steps)) == len(steps), "Rounds with equal steps would have the same noise."


def test_allocator_samples_near_identity_within_small_budget(rng):
    outcome, _ = simulate_path(lambda _: 1, rng, max_draws=1000)
    assert outcome.sample_count <= 1000
    assert 45 < outcome.min_uncertified_distance < 1000 / 7.2 / 2
    assert not outcome.has_low_votes


def test_allocator_stops_early_with_radius_for_low_votes(rng):
    outcome, _ = simulate_path(lambda rows: special.ndtr((120 - rows[:, 0]) / 3), rng)
    assert 115 < outcome.min_uncertified_distance <= 120
    assert outcome.sample_count < 30_000
    assert outcome.has_low_votes
