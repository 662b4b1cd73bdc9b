import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrobust import Smoothing, predict
from tests.unit.attacks.linear_problem import LABELS, MODEL, run_attack


@jax.vmap
def replace_by_uniform_noise(key, image):
    """Fills the image with a uniform value that depends on both the key and the image."""
    value = (jax.random.uniform(key) + 50 * image.sum()) % 1
    return jax.lax.stop_gradient(jnp.full_like(image, value))  # So that restarts stay distinct.


def threshold_first_pixel(images):
    return jnp.stack([0.7 - images[:, 0, 0, 0], images[:, 0, 0, 0] - 0.7], axis=1)


@pytest.mark.filterwarnings("ignore:One step", "ignore:Random noise", "ignore:Gradients were")
def test_score_is_unbiased_by_selection_among_candidates():
    """The true accuracy is 70%. Scoring 23 candidates on their selection samples gives 45%."""
    options = {"attacks": "pgd", "steps": 5, "restarts": 20, "samples": 1, "repeats": 10}
    options |= {"defense": replace_by_uniform_noise, "eot_samples": 1}
    result = run_attack(threshold_first_pixel, labels=np.zeros(40), **options)
    assert 0.63 < result.top1.mean() < 0.77
    assert 0.63 < np.mean([row["scores"]["pgd"]["top1"] for row in result.rows]) < 0.77


@pytest.mark.filterwarnings("ignore:The loss of .* was still rising")
def test_first_repeat_equals_predict_with_abstention_as_error(key):
    options = {"defense": Smoothing(pixel=0.3), "samples": 30, "ids": range(40)}
    result = run_attack(attacks="pgd", eot_samples=2, repeats=1, checks=False, **options)
    prediction = predict(MODEL, result.images, key=key, **options)
    assert prediction.abstained.any()
    assert result.top1.tolist() == (prediction.label == LABELS).tolist()
