"""`MultiTargeted`, against the exact optimum of linear classifiers."""

import functools

import jax
import numpy as np
import pytest

from jaxrobust import InputError, Threat
from jaxrobust.attacks import MultiTargeted, Task, Victim
from tests.unit.attacks.multiclass_problem import MulticlassProblem, compute_linear_logits


@jax.jit
def compute_margins_after_first_step(weights, task):
    model = functools.partial(compute_linear_logits, weights)
    attack = MultiTargeted(steps=1)
    state, _ = attack.step(Victim(model), task, attack.init(task))
    return task.compute_progress(model(state.images))


@pytest.mark.parametrize(
    ("class_count", "threat"),
    [(2, Threat(linf=0.05)), (60, Threat(linf=0.1)), (7, Threat(l2=0.15))],
)
def test_first_step_attains_exact_margin_of_linear_classifier(key, class_count, threat):
    for seed in range(5):
        problem = MulticlassProblem.from_seed(seed, class_count)
        task = Task.pose(key, problem.images, problem.compute_labels(), threat=threat)
        actual = compute_margins_after_first_step(problem.weights, task)
        np.testing.assert_allclose(actual, problem.compute_max_margins(threat), atol=1e-3)


@pytest.mark.parametrize("fields", [{"target_count": 0}, {"gradient": "exact"}])
def test_constructor_raises_input_error_for_invalid_field(fields):
    with pytest.raises(InputError, match=next(iter(fields))):
        MultiTargeted(**fields)
