"""The sequential and fixed-sample methods, against worst-case classifiers."""

import jax
import numpy as np
import pytest
from scipy import stats

from jaxrobust import Smoothing, Threat, certify
from tests.reference import oracles
from tests.unit.certification.resolvable.helpers import assert_worst_case_is_rarely_certified

pytestmark = pytest.mark.numerical

# The decision boundary is at a distance of 0.5 from a blank image.
LINEAR_MODEL = oracles.make_linear_classifier(np.full((4, 4, 1), 0.25), -0.5)


def certify_blank_images(l2, method):
    options = {"smoothing": Smoothing(pixel=0.5), "alpha": 0.2, "max_draws": 1000}
    options |= {"key": jax.random.key(0), "threat": Threat(l2=l2), "chunk_size": 1024}
    images = np.zeros((100, 4, 4, 1), np.float32)
    return certify(LINEAR_MODEL, images, [1] * 100, method=method, **options)


@pytest.fixture(scope="module")
def fixed_result():
    return certify_blank_images(0.1, "fixed")


def compute_cohen_radii(result):
    successes = np.array([count.successes for count in result.votes.counts])
    return 0.5 * stats.norm.ppf(stats.beta.ppf(0.2, successes, 1001 - successes))


def test_certify_keeps_false_certificate_rate_within_alpha_for_all_components(key, rng):
    threat_fields = {"blur": 1, "translation": 2, "contrast": (0, 0.2), "brightness": 0.1}
    smoothing_fields = {"blur": 3, "translation": 3, "contrast": 0.4, "brightness": 0.3}
    assert_worst_case_is_rarely_certified(threat_fields, smoothing_fields, key, rng)


def test_sequential_method_keeps_false_certificate_rate_within_alpha_for_l2():
    assert certify_blank_images(0.5, "sequential").certified.mean() <= 0.2


def test_fixed_method_returns_cohen_radius(fixed_result):
    expected = compute_cohen_radii(fixed_result)
    assert fixed_result.certified_correct.all()
    assert (fixed_result.forward_passes == 1100).all()
    np.testing.assert_allclose(fixed_result.interval, np.c_[0 * expected, expected], rtol=1e-5)
    assert (fixed_result.radius < expected).all()


def test_fixed_method_exceeds_true_radius_at_about_alpha(fixed_result):
    assert 0.05 < (fixed_result.radius >= 0.5).mean() < 0.33


def test_votes_certify_larger_threat_without_new_samples(fixed_result):
    result = fixed_result.votes.certify(Threat(l2=0.48))
    expected = compute_cohen_radii(fixed_result) > 0.48
    np.testing.assert_array_equal(result.certified_correct, expected)
    np.testing.assert_array_equal(result.forward_passes, fixed_result.forward_passes)
