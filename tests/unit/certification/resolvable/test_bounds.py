"""The failure rates that resolvable threats tolerate, against Neyman-Pearson solved on a grid."""

import math

import numpy as np
import pytest
from scipy import stats

from jaxrobust import FoldedGaussian, Laplace, Uniform
from tests.reference import oracles
from tests.unit.certification.resolvable.helpers import make_unclipped_problem


@pytest.mark.parametrize(
    ("component", "size", "distribution", "reference"),
    [
        ("blur", 7, 4, stats.expon(0, 4)),
        ("blur", 7, Uniform(20), stats.uniform(0, 20)),
        ("blur", 7, FoldedGaussian(6), stats.halfnorm(0, 6)),
        ("brightness", 0.4, 0.3, stats.norm(0, 0.3)),
        ("brightness", 0.4, Laplace(0.3), stats.laplace(0, 0.3)),
        ("brightness", 0.4, Uniform(2), stats.uniform(-1, 2)),
    ],
)
def test_tolerance_matches_oracle_for_one_component(component, size, distribution, reference):
    edges = np.linspace(-15, 15, 30_001) * size
    masses = (np.diff(reference.cdf(edges - shift)) for shift in (0, size))
    actual = make_unclipped_problem(
        {component: size}, {component: distribution}
    ).compute_tolerance()
    assert actual == pytest.approx(oracles.compute_min_probability(*masses), rel=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_tolerance_is_sound_and_tight_for_contrast_with_brightness(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.uniform([-0.6, 0, 0], [0, 1, 0.6])
    low, high, max_brightness = np.where(rng.random(3) < 0.85, sizes, 0)
    contrast_std, brightness_std = rng.uniform(0.3, [3 if seed % 2 else 0.6, 0.8])
    problem = make_unclipped_problem(
        {"contrast": (low, high + 0.01), "brightness": max_brightness},
        {"contrast": contrast_std, "brightness": brightness_std},
    )
    expected = min(
        oracles.compute_min_probability_after_relighting(k, b, contrast_std, brightness_std)
        for k in np.linspace(math.log1p(low), math.log1p(high + 0.01), 5)
        for b in (0, max_brightness / 2, max_brightness)
    )
    assert 0.985 * expected <= problem.compute_tolerance() <= expected


@pytest.mark.parametrize(
    "fields", [{"contrast": 0.1}, {"blur": 1, "translation": 3, "brightness": 0.1}], ids=str
)
def test_radius_is_largest_size_that_tolerates_failure_rate(fields):
    noise = {"blur": 5, "translation": 10, "contrast": 0.4, "brightness": 0.4}
    problem = make_unclipped_problem(fields, noise)
    radius = problem.compute_radius(0.05)
    at_radius, beyond_radius = (
        make_unclipped_problem(fields | {problem.primary_component: size}, noise)
        for size in (radius, 1.011 * radius)
    )
    assert beyond_radius.compute_tolerance() < 0.05 < at_radius.compute_tolerance()
    assert problem.compute_radius(0.5) == problem.compute_radius(0.99) == 0
