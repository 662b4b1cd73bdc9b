"""Attacks other than `Attack` implement the protocol, and run through `jaxrobust.attack`."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from jaxrobust.attacks import ATTACKS, Attack, Info, advance_state
from tests.unit.attacks.linear_problem import (
    IMAGES,
    IS_ROBUST,
    L2,
    LINF,
    SCORES,
    WEIGHTS,
    assert_within_budget,
    compute_distances,
    compute_optimal_images,
    run_attack,
)
from tests.unit.attacks.toy_attacks import MinimumNormAttack, RandomSearch


def test_random_search_finds_linear_optimum():
    result = run_attack(attacks=RandomSearch())
    np.testing.assert_allclose(result.images, compute_optimal_images(LINF), atol=1e-6)
    assert result.top1.tolist() == IS_ROBUST.tolist()
    assert result.doubts == []


@pytest.mark.parametrize("threat", [LINF, L2], ids=["linf", "l2"])
def test_minimum_norm_attack_returns_boundary_distance_capped_at_budget(threat):
    result = run_attack(attacks=MinimumNormAttack(), threat=threat, checks=False)
    budget = threat.l2 or threat.linf
    boundary_distances = abs(SCORES) / np.linalg.norm(WEIGHTS.ravel(), 2 if threat.l2 else 1)
    assert 0.1 < (boundary_distances > budget).mean() < 0.9
    assert result.top1.tolist() == (boundary_distances > budget).tolist()
    expected = np.minimum(boundary_distances, budget)
    np.testing.assert_allclose(compute_distances(result.images, threat), expected, atol=1e-4)
    assert_within_budget(result.images, threat)


def test_registry_entry_makes_attack_available_by_name(monkeypatch):
    monkeypatch.setitem(ATTACKS, "deepfool", MinimumNormAttack(steps=50))
    result = run_attack(attacks="deepfool", steps=3, restarts=2, checks=False)
    record = result.rows[0]["attacks"]["deepfool"]
    assert (record["steps"], record["draws"]) == (3, 6)
    assert result.top1.tolist() == IS_ROBUST.tolist()


@dataclasses.dataclass(frozen=True)
class InfeasibleAttack(Attack):
    """Overrides `step` to exceed the budget, with NaN in the first pixel."""

    def step(self, victim, task, state):
        images = state.images + 10 * WEIGHTS
        return advance_state(state, images.at[:, 0, 0].set(jnp.nan)), Info(jnp.float32(0))


def test_attack_returns_feasible_images_when_step_does_not():
    result = run_attack(attacks=InfeasibleAttack(steps=1, random_start=False), checks=False)
    is_attacked = result.chosen == "attack"
    assert is_attacked.any()
    assert_within_budget(result.images, LINF)
    np.testing.assert_array_equal(result.images[is_attacked, 0, 0], IMAGES[is_attacked, 0, 0])
