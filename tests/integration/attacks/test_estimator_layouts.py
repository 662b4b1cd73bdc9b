"""The estimators with several chunks or devices, and with a barrage."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrobust import Barrage, Threat, Transform
from jaxrobust.attacks import EoT, Loss, Task, Victim
from jaxrobust.defenses.barrage.registry import get_builtin_transforms
from jaxrobust.runtime.backend import use_profile
from tests.unit.attacks.nonlinear_problem import (
    IMAGES,
    assert_eot_matches_reference,
    assert_medoid_matches_reference,
    compute_logits,
    make_task,
    scale_pixels_randomly,
)


@pytest.mark.parametrize(
    ("profile", "device_count", "chunk_size"), [("cpu", 1, 9), ("cpu", 2, 6), ("gpu", 2, 6)]
)
def test_eot_matches_gradient_of_each_loss_across_chunks(profile, device_count, chunk_size):
    with use_profile(profile):
        assert_eot_matches_reference(device_count, chunk_size)


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_medoid_minimises_sum_of_squared_distances_across_chunks(profile):
    with use_profile(profile):
        assert_medoid_matches_reference(device_count=2, chunk_size=6)


@pytest.mark.parametrize(("chunk_size", "has_conditional"), [(12, False), (3, True)])
def test_eot_has_one_model_call_site_in_gpu_profile(chunk_size, has_conditional):
    def compute_estimate(loss, task):
        return EoT(4)(Victim(compute_logits, None, chunk_size), task, loss, task.ball.centres, 0)

    with use_profile("gpu"):
        text = jax.jit(compute_estimate).lower(Loss(), make_task()).compile().as_text()
    assert text.count(" dot(") == 2  # Forward and backward.
    assert (" conditional(" in text) == has_conditional


def test_eot_peak_memory_is_independent_of_sample_count():
    task = Task.pose(jax.random.key(0), np.zeros((1, 64, 64, 1)), [0], threat=Threat())
    victim = Victim(lambda x: jnp.sin(x).reshape(len(x), -1, 4).sum(1), scale_pixels_randomly, 20)

    def measure_temporary_bytes(sample_count):
        program = jax.jit(lambda x: EoT(sample_count)(victim, task, Loss("ce", "logits"), x, 0))
        return program.lower(task.ball.centres).compile().memory_analysis().temp_size_in_bytes

    assert measure_temporary_bytes(1000) < 1.05 * measure_temporary_bytes(100)


def test_shared_chain_is_sampled_once_per_image_and_step():
    extra = [Transform(f"divide_by_{n}", lambda image, n=n: image / n) for n in (2, 3, 5)]
    barrage = Barrage(1, without={x.group for x in get_builtin_transforms()}, extra=extra)
    victim = Victim(lambda x: jnp.stack([0 * x[:, 0, 0, 0], x[:, 0, 0, 0]], 1), barrage, 36)
    task = Task.pose(jax.random.key(0), IMAGES, [0, 0, 0], threat=Threat())
    estimator = EoT(12, shared_chain=True)
    compute_estimate = jax.jit(lambda step: estimator(victim, task, Loss("linear"), IMAGES, step))
    divisors = np.round([1 / compute_estimate(step).gradient[:, 0, 0, 0] for step in range(12)], 3)
    assert set(divisors.ravel().tolist()) == {2, 3, 5}
    assert np.ptp(divisors, axis=0).all()
    assert np.ptp(divisors, axis=1).any()
