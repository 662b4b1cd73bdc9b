import jax
import numpy as np
import pytest

from jaxrobust import transforms
from jaxrobust.transforms.color_spaces import MAX_HSV_GAIN
from tests.unit.transforms.helpers import compute_vjp

pytestmark = pytest.mark.numerical


def test_shift_hsv_has_bounded_gradient_near_grey_and_black(rng):
    near_black = np.logspace(-30, -1, 30)[:, None, None] * rng.random((30, 50, 3))
    image = np.concatenate([0.5 + near_black, near_black])
    cotangent = rng.uniform(-1, 1, image.shape)
    actual = compute_vjp(lambda x: transforms.shift_hsv(x, [0.05, 0.25, 0.25]), image, cotangent)
    assert MAX_HSV_GAIN / 2 < np.abs(actual).max() < 4 * MAX_HSV_GAIN


def test_shift_hsv_has_identity_gradient_for_zero_offsets(rng):
    image = 0.5 + 1e-2 * rng.permuted(np.broadcast_to([0, 0.3, 1], (4, 4, 3)), axis=2)
    cotangent = rng.normal(size=image.shape)
    actual = compute_vjp(lambda x: transforms.shift_hsv(x, 0), image, cotangent)
    np.testing.assert_allclose(actual, cotangent, atol=1e-4)


def test_shift_hsv_tints_grey_red_for_added_saturation():
    actual = jax.jit(transforms.shift_hsv)(np.full((1, 1, 3), 0.8), np.array([0, 0.25, 0]))
    np.testing.assert_allclose(actual, [[[0.8, 0.6, 0.6]]], atol=1e-6)
