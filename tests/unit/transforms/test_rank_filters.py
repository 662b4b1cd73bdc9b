import functools

import jax
import numpy as np
import pytest

from jaxrobust import transforms
from jaxrobust.transforms import host
from tests.unit.transforms.helpers import compute_vjp, load_8_bit_images

pytestmark = pytest.mark.numerical


def test_mean_filter_matches_scikit_image_when_total_exceeds_19_bits():
    image = 1 - load_8_bit_images()[0].repeat(2, 0).repeat(2, 1)[..., :1] / 10
    actual = jax.jit(lambda x: transforms.mean_filter(x, 28))(image)
    np.testing.assert_allclose(actual, host.apply_mean_filter(image, 28), atol=1e-6)


@pytest.mark.parametrize("name", ["median", "mean", "bilateral"])
def test_rank_filter_has_gradient_of_mean_over_constant_neighborhood(name, rng):
    levels = rng.integers(0, 12, (7, 9, 1))
    image = np.float32(levels / 255)
    cotangent = rng.normal(size=levels.shape).astype("f4")
    options = {"above": 3, "below": 6} if name == "bilateral" else {}
    function = functools.partial(getattr(transforms, f"{name}_filter"), radius=2, **options)

    rows, columns, _ = np.indices(levels.shape).reshape(3, -1)
    is_averaged = (rows - rows[:, None]) ** 2 + (columns - columns[:, None]) ** 2 <= 4
    neighbors = levels.ravel()
    centers = levels.reshape(-1, 1)
    if name == "median":
        medians = np.round(255 * host.apply_median_filter(image, 2))
        is_averaged &= neighbors == medians.reshape(-1, 1)
    if name == "bilateral":
        is_averaged &= (centers - 6 < neighbors) & (neighbors < centers + 3)
    expected = cotangent.ravel() @ (is_averaged / is_averaged.sum(1, keepdims=True))
    np.testing.assert_allclose(compute_vjp(function, image, cotangent).ravel(), expected, atol=1e-5)
