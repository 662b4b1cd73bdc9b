"""`certify` with linear classifiers, whose smoothed prediction is known exactly."""

import numpy as np
import pytest

from jaxrobust import ABSTAIN, Anchors, Smoothing, Status, Threat, certify
from tests.reference import oracles
from tests.unit.certification.helpers import (
    DIGIT,
    PIXEL_NOISE,
    ROTATION_METHODS,
    make_boundary_classifier,
)

pytestmark = pytest.mark.numerical


@pytest.mark.parametrize("method", ROTATION_METHODS.values(), ids=ROTATION_METHODS)
@pytest.mark.parametrize("angle", [12, -12])
def test_certify_approaches_true_radius_for_rotation(angle, method, key):
    model = make_boundary_classifier(oracles.rotate_image, angle, angle / 100)
    options = {"key": key, "smoothing": PIXEL_NOISE, "method": method}
    result = certify(model, DIGIT[None], threat=Threat(rotation=20), **options)
    assert (result.label[0], result.status[0]) == (1, Status.LOW_VOTES)
    assert 9 < result.radius[0] <= 12
    assert not result.certified[0]
    assert result.certified_correct is None


@pytest.mark.parametrize("method", ["path", Anchors(count=100, parts=50)], ids=["path", "anchors"])
@pytest.mark.parametrize("factor", [1.2, 0.85])
def test_certify_approaches_true_radius_for_scaling(factor, method, key):
    model = make_boundary_classifier(oracles.scale_image, factor, (factor - 1) / 100)
    options = {"key": key, "smoothing": PIXEL_NOISE, "method": method}
    result = certify(model, DIGIT[None], threat=Threat(scaling=0.3), **options)
    assert abs(factor - 1) - 0.05 < result.radius[0] <= abs(factor - 1)
    np.testing.assert_allclose(result.interval[0], 1 + result.radius[0] * np.array([-1, 1]))


def test_certify_keeps_false_certificate_rate_within_alpha_for_rotation(key):
    """The prediction changes exactly at the end of the range. Each copy has independent noise."""
    copies = np.repeat(DIGIT[None], 100, axis=0)
    model = make_boundary_classifier(oracles.rotate_image, 5, 0.05)
    options = {"key": key, "smoothing": PIXEL_NOISE, "alpha": 0.2, "max_draws": 2000}
    result = certify(model, copies, threat=Threat(rotation=5), **options)
    assert result.certified.mean() <= 0.2
    assert len(set(result.forward_passes)) > 10
    assert certify(model, copies, threat=Threat(rotation=3), **options).certified.mean() > 0.9


def test_certify_limits_radius_to_nearer_end_of_asymmetric_range(key):
    model = make_boundary_classifier(oracles.rotate_image, -12, -0.1)
    threat = Threat(rotation=(-5, 20))
    result = certify(model, DIGIT[None], [0], key=key, threat=threat, smoothing=PIXEL_NOISE)
    assert (result.certified[0], result.certified_correct[0], result.radius[0]) == (True, False, 5)
    assert result.interval.tolist() == [[-5, 20]]


@pytest.mark.parametrize("method", ["sequential", "fixed"])
def test_certify_reports_interval_or_abstains_for_asymmetric_brightness(method, key):
    """The first image's prediction changes at -0.25, and the second has no majority class."""
    model = oracles.make_linear_classifier(np.full((4, 4, 1), 1 / 16), 0.25)
    images = np.float32([0.5, 0.25])[:, None, None, None] * np.ones((4, 4, 1), np.float32)
    threat = Threat(brightness=(-0.4, 0.05), clip=False)
    options = {"key": key, "smoothing": Smoothing(brightness=0.3), "chunk_size": 256}
    result = certify(model, images, threat=threat, method=method, max_draws=5000, **options)
    assert result.status.tolist() == [Status.LOW_VOTES, Status.ABSTAINED]
    assert result.label.tolist() == [1, ABSTAIN]
    assert -0.25 < result.interval[0, 0] < -0.1
    assert result.radius[0] == (0.05 if method == "sequential" else -result.interval[0, 0])


def test_certify_depends_on_ids_but_not_on_batch_or_chunk_size(key):
    model = make_boundary_classifier(oracles.rotate_image, 8, 0.1)
    images = np.repeat(DIGIT[None], 20, axis=0)
    options = {"key": key, "threat": Threat(rotation=10), "smoothing": PIXEL_NOISE}
    full = certify(model, images, ids=range(20), max_draws=1500, **options)
    subset = certify(model, images[:3], ids=[19, 4, 7], max_draws=1500, chunk_size=37, **options)
    np.testing.assert_array_equal(subset.radius, full.radius[[19, 4, 7]])
    np.testing.assert_array_equal(subset.forward_passes, full.forward_passes[[19, 4, 7]])
    assert len(set(full.radius)) > 1
