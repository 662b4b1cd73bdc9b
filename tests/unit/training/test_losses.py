import functools

import jax
import numpy as np
import pytest
from scipy import special, stats

from jaxrobust.training.losses import compute_augmix_loss, compute_consistency_loss

pytestmark = pytest.mark.numerical

LOGITS = 3 * np.random.default_rng(0).normal(size=(5, 3, 4))
LABELS = np.array([0, 1, 2, 3, 1])
PROBABILITIES = special.softmax(LOGITS, axis=2)
MEAN_PROBABILITIES = PROBABILITIES.mean(1, keepdims=True)


def evaluate_loss(function, **options):
    return jax.jit(functools.partial(function, **options))(LOGITS, LABELS)


def compute_cross_entropy(probabilities):
    return -np.log(probabilities[np.arange(5), :, LABELS]).mean()


def test_consistency_loss_matches_formula():
    divergence = stats.entropy(MEAN_PROBABILITIES, PROBABILITIES, axis=2).mean()
    entropy = stats.entropy(MEAN_PROBABILITIES, axis=2).mean()
    expected = compute_cross_entropy(PROBABILITIES) + 7 * divergence + 0.5 * entropy
    actual = evaluate_loss(compute_consistency_loss, consistency=7, entropy=0.5)
    assert actual == pytest.approx(expected, rel=1e-5)


def test_ensemble_loss_is_cross_entropy_of_mean_softmax():
    actual = evaluate_loss(compute_consistency_loss, consistency=0, entropy=0, ensemble=True)
    assert actual == pytest.approx(compute_cross_entropy(MEAN_PROBABILITIES), rel=1e-5)


def test_augmix_loss_matches_formula():
    divergence = stats.entropy(MEAN_PROBABILITIES, axis=2) - stats.entropy(PROBABILITIES, axis=2)
    expected = compute_cross_entropy(PROBABILITIES[:, :1]) + 12 * divergence.mean()
    assert evaluate_loss(compute_augmix_loss, weight=12) == pytest.approx(expected, rel=1e-5)
