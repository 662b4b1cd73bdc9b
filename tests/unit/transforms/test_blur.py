import numpy as np
import pytest
from scipy import ndimage

from jaxrobust import transforms
from tests.unit.transforms.helpers import compute_vjp

pytestmark = pytest.mark.numerical


def test_gaussian_blur_gradient_is_its_transpose_for_kernel_wider_than_image(rng):
    cotangent = rng.normal(size=(3, 20, 1)).astype("f4")
    vertical, horizontal = (
        ndimage.gaussian_filter1d(np.eye(length), 2, 0, mode="nearest") for length in (3, 20)
    )
    actual = compute_vjp(lambda x: transforms.gaussian_blur(x, 2), cotangent, cotangent)
    expected = vertical.T @ cotangent[..., 0] @ horizontal
    np.testing.assert_allclose(actual, expected[..., None], atol=1e-6)
