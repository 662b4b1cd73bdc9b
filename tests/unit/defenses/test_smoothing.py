"""The samples of `Smoothing`, and its representation as a pytree."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxrobust import Exponential, InputError, Laplace, Smoothing, Uniform
from tests.reference import oracles


@pytest.mark.numerical
def test_smoothing_samples_stated_distribution_inside_circular_mask(key):
    apply_to_ones = jax.jit(lambda smoothing: smoothing(key, jnp.ones((20_000, 5, 5, 3))))
    samples = np.asarray(apply_to_ones(Smoothing(pixel=0.3, brightness=0.2, disc=True)))
    is_inside = np.broadcast_to(oracles.make_disc_mask(samples[0]), samples[0].shape)
    assert not samples[:, ~is_inside].any()
    assert samples.max() > 2, "Smoothing must not clip."
    expected_covariance = 0.2**2 + 0.3**2 * np.eye(is_inside.sum())
    np.testing.assert_allclose(np.cov(samples[:, is_inside].T), expected_covariance, atol=0.006)
    assert stats.kstest(samples[:, 2, 2, 0], stats.norm(1, np.hypot(0.3, 0.2)).cdf).pvalue > 0.001


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey], ids=["typed", "raw"])
def test_smoothing_splits_single_key_and_converts_uint8(make_key, key):
    smoothing = Smoothing(pixel=0.5)
    white_images = np.full((3, 4, 4, 1), 255, np.uint8)
    expected = smoothing(jax.random.split(key, 3), np.ones(white_images.shape, np.float32))
    np.testing.assert_array_equal(smoothing(make_key(0), white_images), expected)


def test_smoothing_has_scales_as_pytree_leaves():
    smoothing = Smoothing(blur=Uniform(8), brightness=0.5, disc=True)
    assert jax.tree.leaves(smoothing) == [0.5, 8]
    assert jax.tree.map(lambda scale: 2 * scale, smoothing) == smoothing.scaled(2)


def test_smoothing_tree_structure_depends_on_distribution_but_not_scale():
    structure = jax.tree.structure(Smoothing(brightness=Uniform(1)))
    assert structure == jax.tree.structure(Smoothing(brightness=Uniform(2)))
    assert structure != jax.tree.structure(Smoothing(brightness=Laplace(1)))
    assert structure != jax.tree.structure(Smoothing(contrast=Uniform(1)))


def test_smoothing_repr_lists_enabled_components():
    smoothing = Smoothing(blur=Uniform(8), brightness=0.5, disc=True)
    assert repr(smoothing) == "Smoothing(brightness=0.5, blur=Uniform(scale=8.0), disc=True)"


def test_smoothing_treats_number_as_scale_of_default_distribution():
    assert Smoothing(blur=Exponential(3)) == Smoothing(blur=3)


@pytest.mark.parametrize(
    ("name", "value"), [("pixel", -1), ("brightness", np.inf), ("blur", Laplace(1)), ("disc", "no")]
)
def test_smoothing_raises_input_error_for_invalid_field(name, value):
    with pytest.raises(InputError, match=name):
        Smoothing(**{name: value})
