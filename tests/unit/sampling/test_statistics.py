import numpy as np

from jaxrobust.sampling.statistics import compute_accuracy_interval, compute_paired_interval


def measure_coverage(intervals, true_value):
    return np.mean([low < true_value < high for low, high in intervals])


def test_accuracy_interval_covers_true_accuracy_for_fractional_outcomes(rng):
    outcomes = rng.beta(0.2, 0.6, (2000, 20))
    intervals = [compute_accuracy_interval(row.sum(), 20) for row in outcomes]
    assert measure_coverage(intervals, 0.25) > 0.95


def test_paired_interval_covers_true_difference_at_nominal_rate(rng):
    outcomes = rng.beta(0.2, 0.6, (2000, 20))
    intervals = [compute_paired_interval(row + rng.normal(1, 1, 20), row) for row in outcomes]
    assert 0.93 < measure_coverage(intervals, 1) < 0.97
