"""The update rules against step-by-step NumPy oracles."""

import jax
import numpy as np
import pytest

from jaxrobust import Threat
from jaxrobust.attacks import AggMo, Attack, Auto, Estimate
from tests.unit.attacks.nonlinear_problem import IMAGES, compute_cross_entropy_gradient, make_task


@pytest.mark.parametrize("signed", [False, True])
def test_aggmo_matches_published_recurrence(signed):
    attack = Attack(update=AggMo(0.08, signed=signed), steps=30)
    task = make_task(Threat(linf=0.3))
    state = attack.init(task)
    zeros = np.zeros(3, np.float32)
    velocities = np.zeros((3, *IMAGES.shape))
    for _ in range(attack.steps):
        images = np.asarray(state.images)
        gradient = np.asarray(compute_cross_entropy_gradient(images))
        state, _ = attack.move(task, state, Estimate(gradient, zeros, zeros, zeros))
        gradient = np.clip(np.sign(gradient) if signed else gradient, -(8**-0.5), 8**-0.5)
        velocities = (np.array([0, 0.9, 0.99]) * velocities.T).T + gradient
        expected = images + 0.08 * 0.3 / 3 * np.sign(velocities).sum(0)
        expected = expected.clip(IMAGES - 0.3, IMAGES + 0.3)
        np.testing.assert_allclose(state.images, expected, atol=1e-6)


def test_apgd_halves_step_and_restores_best_point_at_published_checkpoints():
    """The loss increases for image 0, decreases for image 1, and increases too rarely for 2."""
    attack = Attack(update=Auto(), steps=100)
    task = make_task()
    state = attack.init(task)
    halving_steps = [[], [], []]
    for step in range(100):
        loss = np.float32([step, -step, step - 3 * (step % 2)])
        previous_size = np.asarray(state.memory.size)
        state, _ = attack.move(task, state, Estimate(np.ones_like(IMAGES), loss, loss, 0 * loss))
        apgd_state = jax.device_get(state.memory)
        for index in np.flatnonzero(apgd_state.size < previous_size):
            halving_steps[index].append(step)
            np.testing.assert_array_equal(
                apgd_state.previous_points[index], apgd_state.best.points[index]
            )
    checkpoints = [22, 41, 57, 70, 80, 87, 93, 99]
    assert halving_steps == [[], checkpoints, checkpoints]
