"""The default attack, against the exact robust accuracy of linear classifiers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from jaxrobust import InputError, Threat, attack
from tests.unit.attacks.multiclass_problem import MulticlassProblem, compute_linear_logits

pytestmark = pytest.mark.filterwarnings("ignore:The loss of|Gradients were zero|Random noise")

THREAT = Threat(linf=0.02)
PROBLEM = MulticlassProblem.from_seed(1, class_count=10)


def run_default(problem=PROBLEM, preprocess=np.asarray, function=compute_linear_logits, **options):
    options = {"key": jax.random.key(0), "threat": THREAT, "steps": 10, "checks": False} | options
    model = Partial(function, problem.weights)
    return attack(model, problem.images, problem.compute_labels(preprocess), **options)


def assert_exact(result, margins):
    assert 0 < (margins < 0).mean() < 1
    assert result.top1.tolist() == (margins < 0).tolist()


def quantize_pixels(images):
    return (images * 12).round() / 12


def classify_quantized(weights, images):
    return compute_linear_logits(weights, quantize_pixels(images))


def classify_with_negated_gradient(weights, images):
    return compute_linear_logits(weights, jax.lax.stop_gradient(2 * images) - images)


def shrink_in_while_loop(_, images):
    def shrink(carry):
        return 0.9 * carry[0] + 0.05, carry[1] + 1

    return jax.lax.while_loop(lambda carry: carry[1] < 3, shrink, (images, jnp.int32(0)))[0]


def test_default_is_exact_for_linear_classifier():
    follow_up_success_count = 0
    for seed in range(6):
        problem = MulticlassProblem.from_seed(seed, class_count=10)
        result = run_default(problem)
        assert_exact(result, problem.compute_max_margins(THREAT))
        follow_up_success_count += (result.success * (result.chosen == "multi_targeted")).sum()
    assert follow_up_success_count > 0


def test_follow_up_runs_only_on_images_that_remain_correct():
    result = run_default()
    for row in result.rows:
        scores = [score for name, score in row["scores"].items() if name != "multi_targeted"]
        assert ("multi_targeted" in row["attacks"]) == all(score["top1"] for score in scores)
        assert "square" not in row["attacks"]
    assert "multi_targeted also ran on" in str(result)


def test_result_is_independent_of_other_images_and_needs_no_compilation_for_them(caplog):
    expected = run_default()
    images = PROBLEM.images.copy()
    images[20:] = images[expected.top1.argmax()]  # Many more images remain correct.
    with jax.log_compiles():
        actual = run_default(PROBLEM._replace(images=images))
    assert "Compiling" not in caplog.text
    np.testing.assert_allclose(actual.images[:20], expected.images[:20], atol=1e-6)


def test_default_is_exact_for_quantized_input():
    for seed in range(3):
        problem = MulticlassProblem.from_seed(seed, class_count=10)
        result = run_default(problem, quantize_pixels, classify_quantized)
        assert_exact(result, problem.compute_max_margins(THREAT, quantize_pixels))
    assert {row.get("gradient_failure") for row in result.rows if row["top1"]} == {"zero"}
    assert "spsa" in result.chosen


def test_default_is_exact_for_defense_with_while_loop():
    result = run_default(defense=shrink_in_while_loop, eot_samples=1, samples=1, repeats=1)
    assert_exact(result, PROBLEM.compute_max_margins(THREAT))  # The defense scales all logits.
    assert result.rows[0]["gradient_failure"] == "missing"
    assert "Skipped, since JAX cannot compute their gradient: annealed_ce" in str(result)


@pytest.mark.parametrize("name", ["pgd", "multi_targeted"])
def test_named_gradient_attack_raises_input_error_for_defense_with_while_loop(name):
    with pytest.raises(InputError, match="cannot differentiate"):
        run_default(defense=shrink_in_while_loop, attacks=name, eot_samples=1, samples=1, repeats=1)


def test_default_is_accurate_for_negated_gradient():
    result = run_default(function=classify_with_negated_gradient, steps=20)
    assert result.top1.sum() <= (PROBLEM.compute_max_margins(THREAT) < 0).sum() + 2
    assert {row.get("gradient_failure") for row in result.rows if row["top1"]} == {"misleading"}
