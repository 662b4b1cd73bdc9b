"""The estimators against automatic differentiation. The integration tests cover more layouts."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.attacks import SPSA, EoT, Loss, Victim
from tests.unit.attacks.nonlinear_problem import (
    IMAGES,
    assert_eot_matches_reference,
    assert_medoid_matches_reference,
    compute_cross_entropy_gradient,
    compute_logits,
    make_task,
)


def compute_estimate(estimator, victim):
    return jax.jit(lambda task: estimator(victim, task, Loss(), task.ball.centres, 0))(make_task())


def test_eot_matches_gradient_of_each_loss_in_single_chunk():
    assert_eot_matches_reference(device_count=1, chunk_size=21)


def test_medoid_minimises_sum_of_squared_distances_in_single_chunk():
    assert_medoid_matches_reference(device_count=1, chunk_size=21)


def test_spsa_matches_gradient_with_one_direction_per_pixel():
    actual = compute_estimate(SPSA(8, delta=0.003), Victim(compute_logits)).gradient
    expected = compute_cross_entropy_gradient(IMAGES)
    np.testing.assert_allclose(actual, expected, atol=0.01 * abs(expected).max())


def test_eot_counts_and_ignores_nonfinite_samples():
    def inject_nan(keys, images):
        is_nan = jax.vmap(jax.random.uniform)(keys) < 0.3
        return images * jnp.where(is_nan, jnp.nan, 1)[:, None, None, None]

    estimate = jax.device_get(compute_estimate(EoT(200), Victim(compute_logits, inject_nan, 600)))
    expected = np.transpose(compute_cross_entropy_gradient(IMAGES)) * (1 - estimate.faults)
    assert (abs(estimate.faults - 0.3) < 0.1).all()
    np.testing.assert_allclose(estimate.gradient.T, expected, atol=1e-3)
