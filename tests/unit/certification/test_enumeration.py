import numpy as np
import pytest
from scipy import ndimage

from jaxrobust import Smoothing, Threat, certify
from jaxrobust.threats.threat import list_shifts
from tests.reference import oracles
from tests.unit.certification.resolvable.helpers import (
    PROBE_IMAGE,
    PROBE_WIDTH,
    make_score_classifier,
)

pytestmark = pytest.mark.numerical


@pytest.mark.parametrize(("padding", "mode"), [("wrap", "grid-wrap"), ("black", "constant")])
def test_enumeration_stops_just_below_first_shift_with_another_label(padding, mode, key, rng):
    images = ndimage.gaussian_filter(rng.random((12, 9, 12, 1), np.float32), (0, 1, 1, 0))
    weights = ndimage.gaussian_filter(rng.random((9, 12, 1)), 1)
    offset = 0.485 * weights.sum()
    shifts = [(y, x) for y in range(-7, 8) for x in range(-7, 8) if y * y + x * x <= 50]
    shifted = [ndimage.shift(images, (0, -y, -x, 0), order=0, mode=mode) for y, x in shifts]
    labels = np.array([(x * weights).sum((1, 2, 3)) > offset for x in shifted])
    clean_labels = labels[shifts.index((0, 0))]
    lengths = np.hypot(*np.transpose(shifts))[:, None]
    min_failing_lengths = np.where(labels != clean_labels, lengths, np.inf).min(0)

    model = oracles.make_linear_classifier(weights, offset)
    threat = Threat(translation=50**0.5, padding=padding)
    result = certify(model, images, key=key, threat=threat, smoothing=None)
    np.testing.assert_array_equal(result.label, clean_labels)
    np.testing.assert_array_equal(result.certified, min_failing_lengths == np.inf)
    np.testing.assert_allclose(result.radius, np.minimum(min_failing_lengths, 50**0.5))
    assert (result.radius < min_failing_lengths).all()
    assert 0 < result.certified.sum() < 12
    for radius, failing_length in zip(result.radius, min_failing_lengths, strict=True):
        assert np.hypot(*list_shifts(Threat(translation=radius), (9, 12)).T).max() < failing_length


@pytest.mark.parametrize("sigma", [2, 4])
def test_enumeration_gives_exact_radius_of_smoothed_classifier(sigma, key, rng):
    """The model is wrong for shifts from 5 to 16, and the smoothed classifier from 5 on."""
    model = make_score_classifier([0, 1, 0, 0, 0], min_blur=-1, threshold=4.5)
    noise = np.round(rng.normal(0, sigma, 10**5))
    rates = [np.mean((noise + shift - 5) % PROBE_WIDTH > 11) for shift in range(7)]
    options = {"key": key, "threat": Threat(translation=6), "method": "enumerate", "chunk_size": 16}
    result = certify(model, PROBE_IMAGE[None], smoothing=Smoothing(translation=sigma), **options)
    assert result.radius[0] == pytest.approx(np.argmax(np.less(rates, 0.5)))
    assert (result.label[0], result.forward_passes[0]) == (1, PROBE_WIDTH)
