"""The premise of the resolvable proof: an attack only shifts the smoothing's parameters."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import fft, ndimage, stats

from jaxrobust import Smoothing
from jaxrobust.transforms import relight, spectral_blur, translate
from tests.unit.certification.resolvable.helpers import PROBE_IMAGE, recover_parameters

pytestmark = pytest.mark.numerical

IMAGE = np.random.default_rng(0).random((9, 14, 3), np.float32)
SMOOTHING = Smoothing(blur=2, translation=2, contrast=0.3, brightness=0.2)
apply_blur = jax.jit(spectral_blur, static_argnames="wrap")


@jax.jit
def sample_parameters(key, image):
    """Returns the (4, 4000) parameters that turn PROBE_IMAGE into smoothed copies of `image`."""
    return jnp.stack(recover_parameters(SMOOTHING(key, image[None].repeat(4000, 0))))


@pytest.mark.parametrize("wrap", [False, True])
def test_spectral_blur_adds_variances(wrap):
    twice = apply_blur(apply_blur(IMAGE, 0.15, wrap=wrap), 0.15, wrap=wrap)
    np.testing.assert_allclose(twice, apply_blur(IMAGE, 0.3, wrap=wrap), atol=1e-6)
    np.testing.assert_allclose(apply_blur(IMAGE, 1e-12, wrap=wrap), IMAGE, atol=1e-11)
    np.testing.assert_array_equal(apply_blur(IMAGE, 0.0, wrap=wrap), IMAGE)


@pytest.mark.parametrize(("wrap", "mode"), [(False, "mirror"), (True, "wrap")])
def test_spectral_blur_matches_sampled_kernel_for_large_variance(wrap, mode):
    expected = ndimage.gaussian_filter(IMAGE, (2, 2, 0), mode=mode)
    np.testing.assert_allclose(apply_blur(IMAGE, 4.0, wrap=wrap), expected, atol=1e-4)


def test_spectral_blur_matches_definition_for_small_variance():
    squared_frequencies = np.add.outer(*(np.linspace(0, np.pi, n) ** 2 for n in IMAGE.shape[:2]))
    spectrum = fft.dctn(IMAGE, 1, axes=(0, 1)) * np.exp(-0.3 * squared_frequencies[..., None] / 2)
    expected = fft.idctn(spectrum, 1, axes=(0, 1))
    np.testing.assert_allclose(apply_blur(IMAGE, 0.3, wrap=False), expected, atol=1e-6)


@pytest.mark.parametrize("shift", [(2, -3), (-1.4, 0.6), (5, 0), (0, -30)])
def test_translate_shifts_by_rounded_pixels(shift, rng):
    image = rng.random((5, 7, 1), np.float32)
    steps = -np.round(shift).astype(int)
    np.testing.assert_array_equal(translate(image, shift), np.roll(image, steps, (0, 1)))
    expected_padded = ndimage.shift(image, (*steps, 0), order=0)
    np.testing.assert_array_equal(translate(image, shift, wrap=False), expected_padded)


def test_smoothing_of_attacked_image_has_shifted_parameters(key):
    attacked = relight(translate(spectral_blur(PROBE_IMAGE, 1.5, wrap=True), (0, 3)), 0.1, 1.25)
    clean = np.asarray(sample_parameters(key, PROBE_IMAGE))
    expected = clean / [[1], [1], [1], [1.25]] + [[1.5], [3], [math.log(1.25)], [0.1]]
    np.testing.assert_allclose(sample_parameters(key, attacked), expected, atol=1e-3)


def test_smoothing_samples_independent_parameters_from_their_distributions(key):
    parameters = np.asarray(sample_parameters(key, PROBE_IMAGE))
    blur, shift, log_contrast, brightness = parameters
    assert stats.kstest(blur, stats.expon(0, 2).cdf).pvalue > 0.001
    assert stats.kstest(log_contrast, stats.norm(0, 0.3).cdf).pvalue > 0.001
    assert stats.kstest(brightness, stats.norm(0, 0.2).cdf).pvalue > 0.001
    assert shift.std() == pytest.approx(math.hypot(2, 12**-0.5), rel=0.04)
    assert abs(np.corrcoef(parameters) - np.eye(4)).max() < 0.05
