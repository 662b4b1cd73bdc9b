"""Models and defenses with unusable gradients: the default attack's result, and the checks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrobust import Barrage, InputError, Threat, Transform
from jaxrobust.attacks import AggMo, Ascent, Attack, bpda
from jaxrobust.defenses.barrage.registry import get_builtin_transforms
from tests.unit.attacks.linear_problem import IMAGES, IS_ROBUST, LABELS, MODEL, run_attack

pytestmark = pytest.mark.filterwarnings("ignore:The loss of .* was still rising")

SINGLE_SAMPLE = {"eot_samples": 1, "samples": 1, "repeats": 1}


def round_pixels(_, images):
    return jnp.round(images * 1000) / 1000


def copy_on_host(_, images):
    return jax.pure_callback(np.copy, images, images, vmap_method="expand_dims")


def test_default_attack_is_exact_with_inverted_approximate_gradient():
    barrage = Barrage(
        1,
        without={transform.group for transform in get_builtin_transforms()},
        extra=Transform("negative", lambda image: 1 - image),
        gradient="identity",
    )
    with pytest.warns(UserWarning, match="fell"):
        result = run_attack(
            labels=1 - LABELS, defense=barrage, steps=10, checks=False, **SINGLE_SAMPLE
        )
    assert result.top1.tolist() == IS_ROBUST.tolist()


def test_default_attack_is_accurate_for_defense_with_zero_gradient():
    with pytest.warns(UserWarning, match="Gradients were zero"):
        result = run_attack(defense=round_pixels, steps=20, **SINGLE_SAMPLE)
    assert abs(result.top1.mean() - IS_ROBUST.mean()) <= 0.025


def test_attack_raises_input_error_for_nondifferentiable_defense():
    with pytest.raises(InputError, match="bpda"):
        run_attack(defense=copy_on_host, attacks="fgsm", checks=False, **SINGLE_SAMPLE)


def test_attack_is_exact_for_host_defense_with_bpda():
    result = run_attack(defense=bpda(copy_on_host), attacks="fgsm", checks=False, **SINGLE_SAMPLE)
    assert result.top1.tolist() == IS_ROBUST.tolist()


def test_attack_warns_about_negated_gradient():
    def negate_gradient(images):
        return MODEL(jax.lax.stop_gradient(2 * images) - images)

    data = {"images": IMAGES.repeat(10, 0), "labels": LABELS.repeat(10)}
    with pytest.warns(UserWarning, match="Random noise succeeds more often|pgd fell") as warnings:
        run_attack(negate_gradient, attacks="pgd", threat=Threat(linf=0.1), **data)
    assert len(warnings) == 2


def test_attack_warns_about_small_step_size():
    with pytest.warns(UserWarning, match="One step succeeds|still rising") as warnings:
        run_attack(attacks=Attack(update=Ascent(0.001), steps=20))
    assert len(warnings) == 2


def test_attack_warns_about_nonfinite_gradient():
    with pytest.warns(UserWarning, match="not finite|zero|Random") as warnings:
        run_attack(lambda images: MODEL(images + jnp.sqrt(0 * images)), attacks="pgd")
    assert any("not finite" in str(warning.message) for warning in warnings)


def test_attack_warns_about_too_few_steps_with_decaying_step_size():
    attack = Attack(update=AggMo(0.1, decay=True), steps=10)
    with pytest.warns(UserWarning, match="has not converged|One step") as warnings:
        run_attack(images=IMAGES.repeat(5, 0), labels=LABELS.repeat(5), attacks=attack)
    assert any("half its steps" in str(warning.message) for warning in warnings)
