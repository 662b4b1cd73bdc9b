import math

import numpy as np
from scipy import special, stats

from jaxrobust.certification.betting import Wealth, compute_min_samples


def test_wealth_rejects_true_null_almost_at_alpha_and_no_more(rng):
    """Ville's inequality is nearly an equality here, so any excess gain would be detected."""
    alpha = 0.2
    shift = 0.5
    run_count = 4000
    wealth = Wealth([run_count], np.array([[shift]]), alpha)
    counts = np.ones(run_count, int)
    for _ in range(400):
        successes = (rng.random(run_count) < special.ndtr(shift)).astype(int)
        wealth.update(np.arange(run_count), np.full(run_count, 0.8), counts, successes)
    assert 0.15 * run_count < wealth.is_rejected.sum() <= stats.binom.ppf(0.999, run_count, alpha)


def test_wealth_update_equals_product_of_sample_factors(rng):
    shifts = np.array([[2.0, 0.1, 1.0], [1.5, 0.6, 0.3]])
    cells = np.sort(rng.choice([1, 2, 3, 6, 7], 600))  # More than one tile, with repeats.
    guesses = rng.uniform(0.4, 0.999, 600)
    counts = rng.integers(1, 5, 600)
    successes = rng.binomial(counts, 0.7)
    expected = np.zeros(9)
    for cell, q, count, success in zip(cells, guesses, counts, successes, strict=True):
        for neighbor, u in enumerate(special.ndtr(shifts[int(cell >= 5)]), cell - 1):
            if u < q:
                factor = (q / u) ** success * ((1 - q) / (1 - u)) ** (count - success)
                expected[neighbor] += math.log(factor)
    wealth = Wealth([5, 4], shifts, 0.001)
    wealth.update(cells, guesses, counts, successes)
    np.testing.assert_allclose(wealth.log_values, expected, rtol=1e-10)


def test_compute_min_samples_matches_analytic_solution():
    assert math.ceil(compute_min_samples(special.ndtri(0.8), 0.001)) == 31
    assert math.ceil(compute_min_samples(special.ndtri(0.9996), 0.001)) == 17_266
