"""Small classifiers and images for the tests of sampling and compilation."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy import special

from jaxrobust import Smoothing

BLANK = np.zeros((1, 4, 4, 1), np.float32)
UNIT_NOISE = Smoothing(pixel=1)
UNIT_WEIGHTS = np.full((4, 4, 1), 0.25)  # Their ℓ₂ norm is 1.
RANDOM_IMAGES = np.random.default_rng(0).random((50, 2, 4, 1), np.float32)
LOGIT_SCALES = [1e-30, 1e-8, 1e-6, 1.0, 1e4, 1e20]
OUT_OF_MEMORY = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")


def flatten_images(images):
    return images.reshape(len(images), -1)


def _scale_pixels(scale, images):
    return scale * flatten_images(images)


def make_pixel_model(scale):
    """Returns a classifier whose logits are the pixel values times `scale`."""
    return Partial(_scale_pixels, np.array(scale, np.float32))


def classify_brightness(images):
    mean = images.mean((1, 2, 3))
    return 50 * jnp.stack([0.5 - mean, mean - 0.5], 1)


def make_images_with_vote_rates(vote_rates, sigma):
    """Returns images that `classify_brightness` puts in class 1 at `vote_rates`, under `sigma`."""
    values = 0.5 + sigma / 4 * special.ndtri(vote_rates)
    return np.float32(values[:, None, None, None] * np.ones((4, 4, 1)))
