"""Every attack in pixel space, against classifiers whose optimum is known."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from jaxrobust import Threat
from jaxrobust.attacks import Ascent, Attack
from jaxrobust.attacks.registry import GRADIENT_ATTACKS
from tests.unit.attacks.linear_problem import (
    IMAGES,
    L2,
    LABELS,
    LINF,
    SMOOTHING,
    WEIGHTS,
    assert_within_budget,
    compute_logits,
    compute_optimal_images,
    run_attack,
)

pytestmark = pytest.mark.filterwarnings("ignore:The loss of .* was still rising")

VARIANTS = {
    "linf": {"threat": LINF},
    "l2": {"threat": L2},
    "targeted": {"threat": LINF, "targets": 1 - LABELS},
    "defended": {"threat": LINF, "defense": SMOOTHING, "eot_samples": 2}
    | {"rule": "mean", "repeats": 1},
}
# With no defense, AttackOptions resolves the first three to pgd or annealed_ce.
EXCLUDED_ATTACKS = ("mot", "annealed_exact", "annealed_identity", "annealed_top5")
EXCLUDED_ATTACKS += ("annealed_straight_through",)  # It equals annealed_ce without rounding.
TOP1_ATTACKS = [name for name in GRADIENT_ATTACKS if name not in EXCLUDED_ATTACKS]


@pytest.mark.parametrize(
    ("variant", "name"),
    [
        *itertools.product(["linf", "l2", "targeted"], TOP1_ATTACKS),
        *itertools.product(["defended"], ["pgd", "mot", "apgd_ce", "spsa", "annealed_ce"]),
    ],
)
def test_gradient_attack_finds_optimum_of_linear_classifier(variant, name):
    threat = VARIANTS[variant]["threat"]
    images = run_attack(attacks=name, steps=60, checks=False, **VARIANTS[variant]).images
    tolerance = 2e-4 if threat.l2 else 1e-6
    np.testing.assert_allclose(images, compute_optimal_images(threat), atol=tolerance)
    assert_within_budget(images, threat)


@pytest.mark.filterwarnings("ignore:The loss of")
@pytest.mark.parametrize(
    ("variant", "name", "min_fraction"),
    [("targeted", "multi_targeted", 0.999), ("linf", "square", 0.999), ("l2", "square", 0.6)],
)
def test_other_attack_approaches_optimum_of_linear_classifier(variant, name, min_fraction):
    """A random direction has a fraction near 0. Square's L₂ windows are coarse at 4 × 4 px."""
    threat = VARIANTS[variant]["threat"]
    images = run_attack(attacks=name, steps=1000, checks=False, **VARIANTS[variant]).images
    optimal = compute_optimal_images(threat)
    gain, max_gain = (((x - IMAGES) * WEIGHTS).sum((1, 2, 3)) for x in (images, optimal))
    assert np.mean(gain / max_gain) > min_fraction
    assert_within_budget(images, threat)


def test_default_attack_finds_exact_top5_accuracy(rng):
    """Each of the eleven logits is a separate pixel, so each optimum is known."""
    images = rng.uniform(0.3, 0.5, (40, 4, 4, 1)).astype(np.float32)
    images[:, 0, 0] = 0.55

    def read_pixels(images):
        return 100 * images.reshape(len(images), -1)[:, :11]

    result = run_attack(read_pixels, images, np.zeros(40), threat=Threat(linf=0.07))
    larger_logit_counts = (read_pixels(images)[:, 1:] + 14 > 55).sum(1)
    assert 0.2 < (larger_logit_counts < 5).mean() < 0.8
    assert result.top5.tolist() == (larger_logit_counts < 5).tolist()
    assert result.top1.tolist() == (larger_logit_counts < 1).tolist()
    logits = read_pixels(result.top5_images)
    assert ((logits > logits[:, :1]).sum(1) < 5).tolist() == result.top5.tolist()


def compute_oscillating_logits(images):
    return compute_logits(WEIGHTS, images + 0.02 * jnp.sin(300 * images))


def test_restarts_lower_true_logit_of_nonconvex_model():
    def compute_true_logits(restarts):
        attack = Attack(update=Ascent(0.05), steps=10)
        model = compute_oscillating_logits
        result = run_attack(model, attacks=attack, restarts=restarts, checks=False)
        return np.asarray(model(result.images))[np.arange(40), LABELS]

    gain = compute_true_logits(restarts=1) - compute_true_logits(restarts=6)
    assert gain.min() >= 0
    assert gain.mean() > 0.01


def test_result_is_independent_of_chunk_size_and_other_images():
    options = {"attacks": "annealed_linear", "steps": 3, "threat": L2, "checks": False}
    options |= {"defense": SMOOTHING, "rule": "mean"}
    expected = run_attack(**options)
    actual = run_attack(images=IMAGES[5:6], labels=LABELS[5:6], chunk_size=2, **options)
    np.testing.assert_allclose(actual.images[0], expected.images[5], atol=1e-6)
    assert actual.top1[0] == expected.top1[5]
