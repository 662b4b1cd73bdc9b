"""`jaxrobust.attack` in parameter space, where the optimum is a corner of the box."""

import jax
import numpy as np
import pytest

from jaxrobust import Threat, attack
from jaxrobust.attacks import SEARCHES
from tests.reference import oracles

THREAT = Threat(brightness=0.1, contrast=0.2, l2=0.4)
MIN_ROBUST_MEAN = 0.5 / 0.8 + 0.1 + 0.4 / 4 / 0.8
MEANS = np.float32(MIN_ROBUST_MEAN + np.array([-0.06, -0.001, 0.001]))
IMAGES = np.tile(MEANS[:, None, None, None], (1, 4, 4, 1))


@pytest.fixture(scope="module")
def result():
    model = oracles.make_linear_classifier(np.full((4, 4, 1), 1 / 16), 0.5)
    return attack(model, IMAGES, [1, 1, 1], key=jax.random.key(0), threat=THREAT, attempts=300)


def test_attack_succeeds_exactly_below_robust_mean(result):
    assert result.top1.tolist() == [0, 0, 1]


def test_every_search_succeeds_near_corner(result):
    assert all(result.rows[0]["scores"][name]["top1"] == 0 for name in SEARCHES)


def test_grid_and_random_plus_find_exact_corner(result):
    assert all(result.rows[1]["scores"][name]["top1"] == 0 for name in ("grid", "random_plus"))


def test_images_are_reported_transformation_plus_full_l2_budget(result):
    for clean, attacked, parameters in zip(IMAGES, result.images, result.parameters, strict=True):
        transformed = parameters["contrast"] * (clean + parameters["brightness"])
        assert 0.399 < np.linalg.norm(attacked - transformed) <= 0.4
