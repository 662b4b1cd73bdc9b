"""Attacks in parameter space with a random defense, an unclipped threat or no gradient."""

import jax
import numpy as np
import pytest

from jaxrobust import Smoothing, Threat, attack
from tests.reference import oracles

STEEP_MODEL = oracles.make_linear_classifier(np.full((4, 4, 1), 100), 800)
MEAN_MODEL = oracles.make_linear_classifier(np.full((4, 4, 1), 1 / 16), 0.1)
IMAGES = np.tile(np.float32([0.6, 0.6, 0.6, 0.3, 0.3, 0.3])[:, None, None, None], (1, 4, 4, 1))


def attack_first_image(model, threat):
    return attack(model, IMAGES[:1], [1], key=jax.random.key(0), threat=threat, attacks="grid")


def attack_smoothed_model(images, ids):
    options = {"threat": Threat(brightness=0.3), "defense": Smoothing(brightness=0.25)}
    options |= {"attacks": ["pgd", "random"], "attempts": 10, "steps": 200}
    options |= {"samples": 300, "eot_samples": 2}
    return attack(MEAN_MODEL, images, [1] * 6, key=jax.random.key(0), ids=ids, **options)


@pytest.fixture(scope="module")
def smoothed_result():
    return attack_smoothed_model(IMAGES, range(6))


def test_l2_ascent_succeeds_when_cross_entropy_saturates():
    assert attack_first_image(STEEP_MODEL, Threat(brightness=0.01, l2=1)).top1 == 0


def test_l2_ascent_falls_back_to_spsa_for_zero_gradient():
    def classify_rounded(images):
        return STEEP_MODEL((255 * images).round() / 255)

    with pytest.warns(UserWarning, match="Gradients were zero"):
        assert attack_first_image(classify_rounded, Threat(brightness=0.01, l2=1)).top1 == 0


def test_l2_ascent_leaves_pixel_range_for_unclipped_threat():
    model = oracles.make_linear_classifier(np.full((4, 4, 1), 100), -800)
    result = attack_first_image(model, Threat(brightness=0.01, l2=4, clip=False))
    np.testing.assert_allclose(result.images, 0.6 - 0.01 - 4 / 4, atol=2e-4)


def test_attack_counts_only_majority_errors_as_success(smoothed_result):
    """At the lowest brightness, a fifth of the samples of the first three images are errors."""
    assert smoothed_result.top1.tolist() == [1, 1, 1, 0, 0, 0]


def test_pgd_converges_to_parameter_bound(smoothed_result):
    for row in smoothed_result.rows:
        assert row["attacks"]["pgd"]["parameters"]["brightness"] < -0.299


def test_result_table_omits_top5_without_grid_top5(smoothed_result):
    assert "top-5" not in repr(smoothed_result)


def test_random_search_depends_on_ids_not_on_order(smoothed_result):
    permuted_result = attack_smoothed_model(IMAGES[[4, 1] * 3], ids=[4, 1, 6, 7, 8, 9])
    expected, actual = (
        [row["attacks"]["random"]["parameters"] for row in result.rows]
        for result in (smoothed_result, permuted_result)
    )
    assert actual[:2] == [expected[4], expected[1]] != actual[2:4]
