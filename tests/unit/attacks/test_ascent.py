import jax
import numpy as np
import pytest

from jaxrobust.attacks import AggMo, Ascent, Attack, Auto, EoT, Estimate, Loss, Victim
from jaxrobust.attacks.ascent import apply_update
from jaxrobust.attacks.base import StepCounter
from jaxrobust.attacks.constraints import ParameterBox
from jaxrobust.attacks.updates import LinearDecay
from tests.unit.attacks.nonlinear_problem import IMAGES, LABELS, compute_logits, make_task

BOX = ParameterBox(np.float32([-30, 0.9]), np.float32([10, 1.1]))
POINTS = np.float32([[0, 1], [0, 1]])
ESTIMATE = Estimate(np.float32([[1, -1], [-1, 0]]), *np.zeros((3, 2), np.float32))


def test_attack_runs_under_jit_with_custom_loss():
    loss = Loss(lambda logits, label: -logits[label] + 1e-3 / logits.std())
    attack = Attack(loss, EoT(1), steps=5)
    images = jax.jit(lambda task: attack.run(Victim(compute_logits), task))(make_task())
    assert np.less(compute_logits(images), compute_logits(IMAGES))[np.arange(3), LABELS].all()


@pytest.mark.parametrize("update", [Ascent(), AggMo(), Auto(), LinearDecay()], ids=repr)
def test_apply_update_projects_any_rule_to_parameter_box(update):
    @jax.jit
    def take_step(step_counter):
        update_state = update.init(POINTS, step_counter.steps)
        return apply_update(update, BOX, update_state, POINTS, ESTIMATE, step_counter)[0]

    np.testing.assert_allclose(take_step(StepCounter(0, 1)), [[10, 0.9], [-30, 1]])


def test_apply_update_keeps_entries_whose_proposal_is_not_finite():
    def propose_points(*_):
        return np.float32([[np.nan, 1.05], [5, np.inf]]), None

    points, _ = apply_update(propose_points, BOX, None, POINTS, ESTIMATE, StepCounter(0, 1))
    np.testing.assert_allclose(points, [[0, 1.05], [5, 1]])
