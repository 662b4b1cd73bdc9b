import math

import numpy as np
import pytest
from scipy import special, stats

from jaxrobust import Anchors
from jaxrobust.certification.geometric.anchors import make_anchor_intervals
from jaxrobust.certification.geometric.warps import Rotation, Scaling
from jaxrobust.certification.result import SelectedClass
from jaxrobust.sampling.statistics import compute_accuracy_interval, compute_lower_bound
from tests.reference import oracles
from tests.unit.certification.helpers import make_unclipped_method

MNIST_SHAPE = (28, 28, 1)
SELECTED_CLASS = SelectedClass(1, 0.9)


def test_anchors_resolve_to_paper_settings_for_mnist():
    count, subinterval_count, batch_size = Anchors().resolve(Rotation(-50, 50), MNIST_SHAPE)
    assert (subinterval_count, batch_size) == (1000, 400)
    assert len(make_anchor_intervals(Rotation(-50, 50), MNIST_SHAPE, count).low) == 696
    assert Anchors().resolve(Scaling(0.7, 1.3), MNIST_SHAPE) == (1500, 500, 400)


def test_anchor_method_keeps_false_pass_rate_within_alpha_despite_repeated_tests(rng):
    """One anchor has exactly the vote rate that it must exceed, and is tested 40 times."""
    alpha = 0.2
    run_count = 200
    anchors = Anchors(count=360, batch=25)
    method = make_unclipped_method(
        {"rotation": (0, 1)}, {"pixel": 1}, alpha=alpha, method=anchors, max_draws=1000
    )

    def is_certified(success_rate):
        job = method.test_anchors(np.array([0.5]), SELECTED_CLASS)
        outcome, _ = oracles.simulate_job(job, lambda _: success_rate, rng)
        return outcome.min_uncertified_distance == math.inf

    assert sum(is_certified(special.ndtr(0.5)) for _ in range(run_count)) <= alpha * run_count
    assert is_certified(0.85)


def test_anchor_method_ends_radius_at_nearest_failing_anchor(rng):
    method = make_unclipped_method({"rotation": 40}, {"pixel": 1}, method=Anchors(count=360))
    job = method.test_anchors(np.full(80, 0.1), SELECTED_CLASS)
    outcome, requests = oracles.simulate_job(job, lambda rows: ~np.isin(rows[:, 0], [-13, 30]), rng)
    assert (outcome.min_uncertified_distance, outcome.has_low_votes) == (12, True)
    assert outcome.sample_count == sum(request.size for request in requests)


@pytest.mark.parametrize(("successes", "count"), [(0, 10), (1, 400), (390, 400), (10**5, 10**5)])
def test_confidence_bounds_match_scipy(successes, count):
    one_sided = stats.binomtest(successes, count, alternative="greater").proportion_ci(0.999)
    two_sided = stats.binomtest(successes, count).proportion_ci()
    assert compute_lower_bound(successes, count, 0.001) == pytest.approx(one_sided.low, abs=1e-9)
    assert compute_accuracy_interval(successes, count) == pytest.approx(two_sided)
