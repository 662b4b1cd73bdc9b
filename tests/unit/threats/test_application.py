"""The order, clipping and masking of `apply_threat`."""

import functools

import jax
import numpy as np
import pytest

from jaxrobust import transforms
from jaxrobust.threats.application import apply_threat
from jaxrobust.transforms.geometric import make_scaling_mask
from tests.reference import oracles

IMAGE = np.random.default_rng(0).random((7, 9, 1), np.float32)


def apply_jitted_threat(parameters, **options):
    return np.asarray(jax.jit(functools.partial(apply_threat, **options))(IMAGE, parameters))


@pytest.mark.numerical
def test_apply_threat_matches_reference_for_all_transformations():
    parameters = {
        "contrast": 1.2,
        "brightness": 0.1,
        "translation": np.float32([1, -2]),
        "blur": 1.5,
        "scaling": 0.8,
        "rotation": 20.0,
        "path": 2.0,
    }
    actual = apply_jitted_threat(parameters, path_transform=lambda image, t: image**t, wrap=True)
    expected = oracles.scale_image(oracles.rotate_image(IMAGE**2, 20), 0.8)
    expected = jax.jit(functools.partial(transforms.spectral_blur, wrap=True))(expected, 1.5)
    expected = 1.2 * (np.roll(expected, (-1, 2), (0, 1)) + 0.1)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_apply_threat_adds_no_operation_without_parameters():
    assert not jax.make_jaxpr(lambda image: apply_threat(image, {}))(IMAGE).eqns


def test_apply_threat_clips_only_after_last_transformation():
    actual = apply_jitted_threat({"brightness": 0.5, "contrast": 0.75}, clip=True)
    np.testing.assert_allclose(actual, np.clip(0.75 * (IMAGE + 0.5), 0, 1), atol=1e-6)


def test_visibility_mask_replaces_scaling_mask_before_brightness():
    parameters = {"scaling": 0.99, "brightness": 0.25}  # This factor masks the outermost pixels.
    np.testing.assert_array_equal(apply_jitted_threat(parameters)[0], 0.25)
    mask = np.array(make_scaling_mask(IMAGE.shape, 1.0))
    mask[3] = False
    actual = apply_jitted_threat(parameters, visibility_mask=mask)
    assert (actual[0] > 0.25).all()
    np.testing.assert_array_equal(actual[3], 0.25)


@pytest.mark.parametrize(("name", "message"), [("l2", "not transformations"), ("path", "is None")])
def test_apply_threat_raises_value_error_for_parameter_it_cannot_apply(name, message):
    with pytest.raises(ValueError, match=message):
        apply_threat(IMAGE, {name: 1.0})
