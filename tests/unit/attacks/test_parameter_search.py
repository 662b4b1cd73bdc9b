"""The gradient-free searches, with a NumPy function in place of the model."""

import numpy as np
import pytest

from jaxrobust import Threat
from jaxrobust.attacks.parameter_search import SearchObjective, run_random_plus
from jaxrobust.threats.parameter_space import ParameterSpace

IMAGE_SHAPE = (4, 4, 1)


def run_job(job, compute_logits):
    try:
        request = next(job)
        while True:
            request = job.send(compute_logits(request.parameters))
    except StopIteration as finished:
        return finished.value


def test_random_plus_converges_to_interior_maximum():
    def compute_logits(points):
        return np.c_[0 * points[:, 0], -np.square((points - [17, -0.1]) / [50, 0.5]).sum(1)]

    space = ParameterSpace(Threat(rotation=50, brightness=0.5), IMAGE_SHAPE)
    objective = SearchObjective(space, class_count=2, label=0, target=None, sample_count=1)
    points = run_job(run_random_plus(objective, np.random.RandomState(0), 5), compute_logits)
    assert (abs(points - [17, -0.1]) <= [1, 0.01]).all()


@pytest.mark.parametrize(("target", "top_k", "expected"), [(None, 1, 0), (2, 1, 1), (None, 5, 2)])
def test_objective_ranks_success_above_higher_cross_entropy(target, top_k, expected):
    logits = np.zeros((4, 7)) - [0, 9, 9, 9, 9, 9, 9]
    logits[0, 1] = 0.3
    logits[1, 2] = 0.2
    logits[2, 1:6] = 0.01
    logits[3, 1:] = -0.01
    space = ParameterSpace(Threat(blur=3), IMAGE_SHAPE)
    objective = SearchObjective(space, 7, label=0, target=target, sample_count=1, top_k=top_k)
    job = objective.select_best_point(np.arange(4.0)[:, None], is_random=False)
    assert run_job(job, lambda points: logits[points[:, 0].astype(int)]) == expected
