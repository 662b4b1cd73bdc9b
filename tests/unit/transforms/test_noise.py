import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from skimage import util

from jaxrobust import transforms
from jaxrobust.transforms import noise
from tests.reference.skimage_barrage import NOISES
from tests.unit.transforms.helpers import make_value_and_vjp

pytestmark = pytest.mark.numerical

add_noise = jax.jit(transforms.add_noise)


@pytest.mark.parametrize("kind", range(6), ids=NOISES)
def test_add_noise_has_distribution_of_scikit_image(kind, key, rng):
    levels = np.float32([0.05, 0.25, 0.5, 0.9, 1])
    image = np.broadcast_to(levels[:, None, None], (5, 20_000, 1))
    actual = np.clip(add_noise(image, kind, key), 0, 1)
    expected = np.float32(util.random_noise(image, NOISES[kind], rng))
    for actual_row, expected_row in zip(actual[..., 0], expected[..., 0], strict=True):
        assert stats.ks_2samp(actual_row, expected_row, method="asymp").pvalue > 1e-3


def test_add_noise_is_independent_across_pixels_and_keys():
    image = np.zeros((5, 20_000, 1), "f4")
    rows = np.reshape([add_noise(image, 0, jax.random.key(seed)) for seed in range(2)], (8, -1))
    np.testing.assert_allclose(np.corrcoef(rows), np.eye(8), atol=0.03)


def test_add_noise_has_value_and_derivative_of_each_channels_kind(key, rng):
    image = np.float32(rng.uniform(0.2, 0.8, (20, 20, 6)))
    compute_value_and_vjp = jax.jit(make_value_and_vjp(transforms.add_noise))
    ones = np.ones((20, 20, 3), np.float32)
    results = [
        compute_value_and_vjp(image[..., kinds], ones, kind=kinds, key=key)
        for kinds in np.arange(6).reshape(2, 3)
    ]
    noisy, derivative = np.concatenate(results, -1)
    np.testing.assert_array_equal(derivative[..., [0, 5]], 1)
    np.testing.assert_allclose(derivative[..., 1], (noisy / image)[..., 1], rtol=1e-5)
    np.testing.assert_array_equal(derivative[..., 2:5], (noisy == image)[..., 2:5])
    impulse_values = [set(noisy[..., kind][derivative[..., kind] == 0]) for kind in (2, 3, 4)]
    assert impulse_values == [{1}, {0}, {0, 1}]


def test_poisson_quantiles_match_exact_distribution():
    @jax.jit
    def compute_quantiles(probabilities, rate):
        z = noise._compute_normal_quantile(probabilities)
        return noise._compute_poisson_quantile(probabilities, z, jnp.full_like(z, rate))

    probabilities = np.float32((np.arange(2**16) + 0.5) / 2**16)
    for rate in (0, 0.01, 1, 3.99, 4, 5.5, 30, 1000, 65536):
        quantiles = compute_quantiles(probabilities, float(rate))
        values, counts = np.unique(quantiles, return_counts=True)
        error = counts.cumsum() / len(probabilities) - stats.poisson.cdf(values, rate)
        assert abs(error).max() < 4e-4
