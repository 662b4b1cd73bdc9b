import jax
import numpy as np
import pytest

from jaxrobust import transforms
from tests.reference import oracles

IMAGES = oracles.make_worst_case_images()

rotate_by_each = jax.jit(jax.vmap(transforms.rotate, (None, 0)))
scale_by_each = jax.jit(jax.vmap(transforms.scale, (None, 0)))
ANGLES = np.float32([-170, -50, -0.01, 0, 0.5, 45, 90, 137.3])


@pytest.mark.numerical
@pytest.mark.parametrize("name", IMAGES)
def test_rotate_matches_scipy(name):
    expected = [oracles.rotate_image(IMAGES[name], angle) for angle in ANGLES]
    np.testing.assert_allclose(rotate_by_each(IMAGES[name], ANGLES), expected, atol=1e-5)


@pytest.mark.numerical
@pytest.mark.parametrize("name", IMAGES)
def test_scale_matches_scipy(name):
    factors = np.float32([0.31, 0.5, 0.71, 0.999, 1, 1.001, 1.3, 4])
    expected = [oracles.scale_image(IMAGES[name], factor) for factor in factors]
    np.testing.assert_allclose(scale_by_each(IMAGES[name], factors), expected, atol=1e-5)


@pytest.mark.numerical
def test_rotate_turns_anticlockwise_for_positive_angle():
    (actual,) = np.asarray(rotate_by_each(IMAGES["noise"], ANGLES))[ANGLES == 90]
    np.testing.assert_allclose(actual, np.rot90(IMAGES["noise"]), atol=1e-5)


@pytest.mark.numerical
@pytest.mark.parametrize("name", ["noise", "checkerboard", "wide"])
def test_rotate_keeps_inscribed_circle_with_disc(name):
    actual = jax.jit(transforms.rotate, static_argnames="disc")(IMAGES[name], 0, disc=True)
    np.testing.assert_array_equal(actual, IMAGES[name] * oracles.make_disc_mask(IMAGES[name]))


@pytest.mark.numerical
@pytest.mark.parametrize("image_size", [11, 21, 28])
def test_scale_is_continuous_from_above_at_each_threshold(image_size):
    white = np.ones((image_size, image_size, 1), np.float32)
    scale_image = jax.jit(transforms.scale)
    for border in range(image_size // 2 - 1):
        width = image_size - 2 * border
        threshold = (width - 1) / (image_size - 1)
        assert np.count_nonzero(scale_image(white, threshold)) == width**2
        assert np.count_nonzero(scale_image(white, threshold - 1e-6)) == (width - 2) ** 2


@pytest.mark.parametrize("transform", [transforms.rotate, transforms.scale])
def test_certified_warp_has_no_operation_with_reduced_precision(transform):
    program = jax.jit(transform).lower(IMAGES["noise"], 0.9).as_text()
    assert "dot_general" not in program
    assert "convolution" not in program
