"""`certify` along a rotation, scaling or path, with classifiers whose prediction is known."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrobust import ABSTAIN, Anchors, InputError, Path, Smoothing, Threat, attack, certify
from jaxrobust.runtime.backend import use_profile
from tests.reference import oracles
from tests.unit.certification.helpers import (
    DIGIT,
    PIXEL_NOISE,
    ROTATION_METHODS,
    make_boundary_classifier,
)

pytestmark = pytest.mark.numerical

with_each_method = pytest.mark.parametrize(
    "method", ROTATION_METHODS.values(), ids=ROTATION_METHODS
)


@with_each_method
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"brightness": 0.1}, True),
        ({"brightness": 0.21}, False),
        ({"brightness": (-0.05, 0.4)}, True),
        ({"brightness": (-0.21, 0.0)}, False),
        ({"brightness": 0.05, "l2": 0.1}, True),
    ],
    ids=str,
)
def test_certify_covers_brightness_with_rotation(fields, expected, method, key):
    """The classifier predicts 1 until the image is 0.2 darker."""
    grey = np.full((1, 8, 8, 1), 0.5, np.float32)
    disc_mask = oracles.make_disc_mask(grey[0])
    model = oracles.make_linear_classifier(disc_mask, 0.3 * disc_mask.sum())
    smoothing = Smoothing(pixel=0.2, brightness=0.2, disc=True)
    threat = Threat(rotation=2, **fields, clip=False)
    result = certify(model, grey, [1], key=key, threat=threat, smoothing=smoothing, method=method)
    assert result.certified_correct[0] == expected


@with_each_method
@pytest.mark.parametrize(("l2", "expected"), [(0.2, True), (0.301, False)])
def test_certify_covers_l2_with_rotation(l2, expected, method, key):
    """The decision boundary is at a distance of 0.3 from the blank image."""
    blank = np.zeros((1, 8, 8, 1), np.uint8)
    threat = Threat(rotation=2, l2=l2)
    model = oracles.make_linear_classifier(np.full((8, 8, 1), 1 / 8), -0.3)
    result = certify(model, blank, key=key, threat=threat, smoothing=PIXEL_NOISE, method=method)
    assert result.certified[0] == expected
    assert (result.label[0], result.radius[0]) == ((1, 2) if expected else (ABSTAIN, 0))


@pytest.mark.parametrize("method", ["path", Anchors(count=20, parts=5)], ids=["path", "anchors"])
def test_certify_covers_jump_just_below_factor_one(method, key):
    """The classifier depends on the border, which any factor below 1 turns black."""
    white = np.ones((1, 8, 8, 1), np.float32)
    border = np.ones((8, 8, 1))
    border[1:-1, 1:-1] = 0
    model = oracles.make_linear_classifier(border, 14)
    options = {"key": key, "smoothing": PIXEL_NOISE, "method": method}
    assert not certify(model, white, threat=Threat(scaling=1e-6), **options).certified[0]
    assert certify(model, white, threat=Threat(scaling=(0, 0.1)), **options).certified[0]


def classify_with_nan(nan_fraction, images):
    """Returns class 0, or a NaN logit for class 0, which argmax would take for the maximum."""
    is_nan = jax.scipy.stats.norm.cdf(images[:, 0, 0] / 0.2) <= nan_fraction
    return jnp.where(is_nan, jnp.array([jnp.nan, 0]), jnp.array([1.0, 0]))


@pytest.mark.parametrize(("nan_fraction", "expected"), [(0.1, True), (0.6, False), (1.0, False)])
def test_certify_counts_nan_logits_for_no_class(nan_fraction, expected, key):
    model = jax.tree_util.Partial(classify_with_nan, np.float32(nan_fraction))
    blank = np.zeros((1, 4, 4, 1), np.float32)
    result = certify(model, blank, [0], key=key, threat=Threat(rotation=5), smoothing=PIXEL_NOISE)
    assert result.certified_correct.tolist() == [expected]
    assert result.label[0] == (0 if expected else ABSTAIN)


@with_each_method
def test_certify_succeeds_in_float64_mode(method, key):
    model = make_boundary_classifier(oracles.rotate_image, 8, 0.1)
    options = {"key": key, "threat": Threat(rotation=4), "smoothing": PIXEL_NOISE}
    with jax.enable_x64():
        assert certify(model, DIGIT[None], method=method, **options).certified[0]


def test_certify_and_attack_use_current_state_of_mutable_path(key):
    ramp = np.linspace(0, 1, 8, dtype=np.float32)
    state = {}
    path = Path(lambda x, t: x * (1 - t * state["ramp"]), lambda x, *_: x * state["ramp"], 0, 1)
    image = np.zeros((1, 8, 8, 1), np.float32)
    image[:, 0] = 1
    model = oracles.make_linear_classifier(image[0], 6)
    options = {"key": key, "threat": Threat(path=path)}
    for current_ramp, is_robust in ((ramp[:, None, None], True), (ramp[None, :, None], False)):
        state["ramp"] = current_ramp
        assert certify(model, image, smoothing=PIXEL_NOISE, **options).certified[0] == is_robust
        assert attack(model, image, [1], attacks="grid", **options).rows[0]["top1"] == is_robust


def test_certify_requires_explicit_rounding_for_division_on_tpu(key):
    path = Path(lambda x, t: x / t, lambda x, low, _: x / low**2, 0.9, 1.1, 1)
    model = oracles.make_linear_classifier(DIGIT, 0)
    options = {"key": key, "smoothing": PIXEL_NOISE, "chunk_size": 64}
    with use_profile("tpu"):
        with pytest.raises(InputError, match="uses div"):
            certify(model, DIGIT[None], threat=Threat(path=path), **options)
        path = dataclasses.replace(path, rounding=1e-3)
        assert certify(model, DIGIT[None], threat=Threat(path=path), **options).certified[0]
