import math

import pytest
from scipy import stats

from jaxrobust.certification.resolvable.contrast_bound import (
    ContrastAttacks,
    compute_joint_bound,
    compute_two_step_bound,
)


def test_joint_bound_is_tighter_than_two_step_bound_for_tss_cifar10_row():
    attacks = ContrastAttacks(math.log(0.6), math.log(1.4), 1, 1 / 0.4, 0)
    assert 1 - compute_two_step_bound(attacks) == pytest.approx(0.9988, abs=1e-4)
    assert 1 - compute_joint_bound(attacks) == pytest.approx(0.957, abs=1e-3)


@pytest.mark.parametrize("k", [-4.6, -0.3, 1e-6, 0.3, 4.6])
def test_bounds_match_analytic_solution_when_only_variance_changes(k):
    attacks = ContrastAttacks(min(k, 0), max(k, 0), 0, 0, 0)
    edge = stats.norm.ppf(0.75) * math.exp(-k)
    expected = 2 * stats.norm.cdf(edge) - 1 if k > 0 else 2 * stats.norm.sf(edge)
    assert compute_two_step_bound(attacks) == pytest.approx(expected)
    assert 0.97 * expected <= compute_joint_bound(attacks) <= expected
