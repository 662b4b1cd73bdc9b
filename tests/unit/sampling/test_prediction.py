import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from jaxrobust import ABSTAIN, predict
from jaxrobust.sampling.prediction import make_ranking_executor, rank_ensembles
from tests.reference.oracles import make_linear_classifier
from tests.unit.sampling.helpers import (
    BLANK,
    LOGIT_SCALES,
    RANDOM_IMAGES,
    UNIT_NOISE,
    UNIT_WEIGHTS,
    classify_brightness,
    make_pixel_model,
)

pytestmark = pytest.mark.numerical


@pytest.mark.parametrize("scale", LOGIT_SCALES)
def test_predict_returns_argmax_of_one_pass_without_defense(scale, key):
    result = predict(make_pixel_model(scale), RANDOM_IMAGES, key=key)
    np.testing.assert_array_equal(result.label, RANDOM_IMAGES.reshape(50, 8).argmax(1))
    assert (result.forward_passes == 1).all()


@pytest.mark.parametrize("scale", [1e-30, 1e-8, 1e-6])
def test_mean_rule_follows_mean_logit_for_small_logits(scale, key):
    options = {"key": key, "defense": UNIT_NOISE, "rule": "mean"}
    expected = predict(make_pixel_model(1e-4), RANDOM_IMAGES, **options).label
    actual = predict(make_pixel_model(scale), RANDOM_IMAGES, **options).label
    np.testing.assert_array_equal(actual, expected)


def test_vote_fractions_match_normal_cdf(key):
    margins = np.array([-1, 0, 0.3, 2])
    images = np.float32(margins[:, None, None, None] * UNIT_WEIGHTS)
    model = make_linear_classifier(UNIT_WEIGHTS, 0)
    result = predict(model, images, key=key, defense=UNIT_NOISE, samples=20_000, unclipped=True)
    np.testing.assert_allclose(result.scores[:, 1], special.ndtr(margins), atol=0.012)
    assert result.label.tolist() == [0, ABSTAIN, 1, 1]
    assert result.abstained.tolist() == [False, True, False, False]


def test_abstention_matches_binomial_test(key):
    model = make_linear_classifier(UNIT_WEIGHTS, -0.4)
    images = BLANK.repeat(200, 0)
    result = predict(model, images, key=key, defense=UNIT_NOISE, samples=40, alpha=0.05)
    vote_counts = np.rint(40 * result.scores[:, 1]).astype(int)
    expected = [stats.binomtest(count, 40).pvalue > 0.05 for count in vote_counts]
    assert result.abstained.tolist() == expected
    assert 40 < sum(expected) < 160


@pytest.mark.parametrize("rule", ["vote", "mean"])
def test_predict_abstains_for_nan_logits(rule, key):
    model = make_pixel_model(np.nan)
    result = predict(model, RANDOM_IMAGES[:1], key=key, defense=UNIT_NOISE, rule=rule)
    assert result.label[0] == ABSTAIN
    assert not result.scores.any()


def test_custom_defense_is_scored_by_mean_softmax(key):
    @jax.vmap
    def invert_randomly(key, image):
        return jnp.where(jax.random.bernoulli(key, 0.7), 1 - image, image)

    model = make_linear_classifier(UNIT_WEIGHTS, 1)
    result = predict(model, BLANK, key=key, defense=invert_randomly, samples=5000)
    expected = 0.7 * special.expit(3) + 0.3 * special.expit(-1)
    assert result.scores[0, 1] == pytest.approx(expected, abs=0.02)


@jax.vmap
def replace_with_noise(key, image):
    """`classify_brightness` returns class 0 for 70% of the results."""
    return jnp.full_like(image, jax.random.uniform(key) - 0.2)


def predict_from_noise(images, key):
    options = {"defense": replace_with_noise, "samples": 1, "chunk_size": 8}
    return predict(classify_brightness, images, key=key, **options).label


def test_default_ids_give_independent_noise_across_calls(key):
    labels = np.concatenate([predict_from_noise(image[None], key) for image in RANDOM_IMAGES[:25]])
    assert 0.4 < np.mean(labels == 0) < 0.95
    np.testing.assert_array_equal(labels, predict_from_noise(RANDOM_IMAGES, key)[:25])


def test_default_ids_give_independent_noise_to_duplicate_images(key):
    labels = predict_from_noise(RANDOM_IMAGES[:1].repeat(500, 0), key)
    assert 0.63 < np.mean(labels == 0) < 0.77


def test_rank_ensembles_uses_first_samples_of_predict(key):
    model = make_pixel_model(1.0)
    ids = np.arange(50)
    true_labels = ids % 8
    sizes = [1, 20]
    executor = make_ranking_executor(model, UNIT_NOISE, key, RANDOM_IMAGES.shape[1:])
    result = rank_ensembles(executor, RANDOM_IMAGES, ids, true_labels, sizes)
    for column, size in enumerate(sizes):
        options = {"defense": UNIT_NOISE, "samples": size, "rule": "mean", "ids": ids}
        expected = predict(model, RANDOM_IMAGES, key=key, **options)
        expected_ranks = (expected.scores >= expected.scores[ids, true_labels, None]).sum(1)
        np.testing.assert_array_equal(np.array(result.labels["mean"])[:, column], expected.label)
        np.testing.assert_array_equal(np.array(result.ranks["mean"])[:, column], expected_ranks)
