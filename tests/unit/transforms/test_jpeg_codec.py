import functools

import jax
import numpy as np
import pytest

from jaxrobust import transforms
from tests.unit.transforms.helpers import compute_vjp

pytestmark = pytest.mark.numerical


def test_jpeg_has_identity_gradient_for_one_channel(rng):
    image = rng.uniform(0.4, 0.6, (11, 9, 1))
    cotangent = rng.normal(size=image.shape)
    actual = compute_vjp(lambda x: transforms.jpeg(x, 30), image, cotangent)
    np.testing.assert_allclose(actual, cotangent, rtol=1e-5)


def test_jpeg_derivative_keeps_luma_and_removes_finest_chroma(rng):
    image = np.float32(rng.uniform(0.4, 0.6, (16, 16, 3)))
    luma = np.float32(rng.normal(size=(16, 16, 1))).repeat(3, 2)
    checkerboard = np.float32(np.indices((16, 16, 1)).sum(0) % 2 - 0.5)
    chroma = checkerboard * np.float32([0.587, -0.299, 0])
    compress_image = functools.partial(transforms.jpeg, quality=75)
    compute_jvp = jax.jit(lambda tangent: jax.jvp(compress_image, (image,), (tangent,))[1])
    np.testing.assert_allclose(compute_jvp(luma + chroma), luma, atol=1e-5)
