"""The sequential test, on simulated votes."""

import math

import numpy as np
import pytest
from scipy import stats

from jaxrobust.certification.result import SelectedClass
from tests.reference import oracles
from tests.unit.certification.helpers import make_unclipped_method


def make_l2_method(l2, **options):
    return make_unclipped_method({"l2": l2}, {"pixel": 1}, **options)


def simulate_image(method, success_rate, rng):
    selected = SelectedClass(1, (rng.binomial(100, success_rate) + 1) / 102)
    outcome, _ = oracles.simulate_job(
        method.test_class(None, selected), lambda _: success_rate, rng
    )
    return outcome


@pytest.mark.parametrize("true_radius", [0, 0.5, 1])
def test_sequential_method_keeps_false_radius_rate_within_alpha(true_radius, rng):
    method = make_l2_method(1, alpha=0.3, max_draws=2000)
    outcomes = [simulate_image(method, stats.norm.cdf(true_radius), rng) for _ in range(300)]
    radii = [outcome.certified_distance for outcome in outcomes]
    assert 0 < np.mean([radius is not None and radius >= true_radius for radius in radii]) <= 0.3


@pytest.mark.parametrize(("required_rate", "min_samples"), [(0.8, 31), (0.9996, 17_266)])
def test_sequential_method_costs_near_minimum_for_unanimous_votes(required_rate, min_samples, rng):
    outcome = simulate_image(make_l2_method(stats.norm.ppf(required_rate)), 1.0, rng)
    assert outcome.min_uncertified_distance == math.inf
    assert min_samples <= outcome.sample_count <= 1.2 * min_samples


def test_sequential_method_certifies_margin_that_100_000_samples_would(rng):
    method = make_l2_method(stats.norm.ppf(0.9))
    outcomes = [simulate_image(method, 0.908, rng) for _ in range(40)]
    assert np.mean([outcome.min_uncertified_distance == math.inf for outcome in outcomes]) >= 0.9


def test_sequential_method_stops_early_with_radius_for_low_votes(rng):
    method = make_l2_method(stats.norm.ppf(0.9))
    outcomes = [simulate_image(method, 0.7, rng) for _ in range(40)]
    assert all(outcome.has_low_votes and outcome.sample_count <= 1000 for outcome in outcomes)
    radii = [outcome.certified_distance or 0 for outcome in outcomes]
    assert np.median(radii) > 0.2  # The true radius is 0.52.


def test_memoised_states_do_not_depend_on_earlier_images():
    reused_method = make_l2_method(1, max_draws=3000)
    for seed in range(40):
        rate = (0.99, 0.95, 0.85)[seed % 3]
        new_method = make_l2_method(1, max_draws=3000)
        expected = simulate_image(new_method, rate, np.random.default_rng(seed))
        assert simulate_image(reused_method, rate, np.random.default_rng(seed)) == expected
