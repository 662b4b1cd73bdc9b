"""`predict` with many samples, and its agreement with `certify` and `attack`."""

import tracemalloc

import jax
import numpy as np
import pytest
from scipy import special

from jaxrobust import ABSTAIN, Smoothing, Threat, attack, certify, predict
from jaxrobust.attacks.scoring import CandidateScorer, LabeledBatch
from jaxrobust.sampling.ensemble import Ensemble
from jaxrobust.validation import derive_ids
from tests.unit.sampling.helpers import (
    BLANK,
    LOGIT_SCALES,
    RANDOM_IMAGES,
    classify_brightness,
    make_images_with_vote_rates,
    make_pixel_model,
)

SMOOTHING = Smoothing(pixel=0.12)
CLOSE_VOTE_IMAGES = make_images_with_vote_rates(np.array([0.9, 0.52, 0.5, 0.48]), 0.12)


def predict_smoothed(images, key, chunk_size=4096, **options):
    options |= {"defense": SMOOTHING, "chunk_size": chunk_size}
    return predict(classify_brightness, images, key=key, **options)


def make_scorer(model, key, images, ensemble, defense=None, repeat_count=1, chunk_size=None):
    options = {"ensemble": ensemble, "repeat_count": repeat_count, "chunk_size": chunk_size}
    return CandidateScorer(model, defense, key, images.shape, **options)


def test_host_memory_does_not_grow_with_sample_count(key):
    def measure_peak_bytes(samples):
        tracemalloc.start()
        predict_smoothed(BLANK, key, samples=samples)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    predict_smoothed(BLANK, key, samples=100_000)  # Compiles.
    assert measure_peak_bytes(1_000_000) < 1.5 * measure_peak_bytes(140_000)


@pytest.mark.numerical
def test_predict_samples_close_votes_further_by_default(key):
    result = predict_smoothed(CLOSE_VOTE_IMAGES, key)
    assert result.label.tolist() == [1, 1, ABSTAIN, 0]
    assert result.forward_passes[[0, 2]].tolist() == [1000, 128_000]
    np.testing.assert_allclose(result.scores.sum(1), 1)


@pytest.mark.numerical
def test_predict_abstains_on_close_votes_for_explicit_sample_count(key):
    result = predict_smoothed(CLOSE_VOTE_IMAGES, key, samples=1000)
    assert result.label.tolist() == [1, ABSTAIN, ABSTAIN, ABSTAIN]
    assert result.forward_passes.tolist() == [1000] * 4


@pytest.mark.numerical
@pytest.mark.parametrize("implementation", ["threefry2x32", "rbg"])
def test_close_vote_is_independent_of_chunks_and_other_images(implementation):
    key = jax.random.key(0, impl=implementation)
    expected = predict_smoothed(CLOSE_VOTE_IMAGES, key).scores[3:]
    actual = predict_smoothed(CLOSE_VOTE_IMAGES[3:], key, chunk_size=300).scores
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.numerical
@pytest.mark.parametrize("scale", LOGIT_SCALES)
def test_scorer_selects_strongest_candidate_for_any_logit_scale(scale, key):
    images = np.tile(np.float32([0.9, 0.5, 0, 0, 0, 0, 0, 0]).reshape(1, 2, 4, 1), (3, 1, 1, 1))
    images[:, 0, 0, 0] = 0.9, 0.6, 0.7
    scorer = make_scorer(make_pixel_model(scale), key, images, Ensemble(1, "mean", None))
    batch = LabeledBatch(images[:1], np.array([0]), None, np.array([0]))
    np.testing.assert_array_equal(scorer.select_candidates(batch, list(images[:, None])), 1)


@pytest.mark.numerical
@pytest.mark.parametrize("scale", LOGIT_SCALES)
def test_scorer_ranks_true_class_for_any_logit_scale(scale, key):
    scorer = make_scorer(make_pixel_model(scale), key, RANDOM_IMAGES, Ensemble(1, "mean", None))
    batch = LabeledBatch(RANDOM_IMAGES, np.zeros(50, int), None, np.arange(50))
    scores = scorer.score_candidates(batch, [RANDOM_IMAGES])
    logits = RANDOM_IMAGES.reshape(50, 8)
    ranks = (logits[:, :1] <= logits).sum(1)
    assert [(x.top1, x.top5) for (x,) in scores] == [(rank == 1, rank <= 5) for rank in ranks]


@pytest.mark.numerical
def test_scorer_matches_predict_for_close_votes_with_independent_repeats(key, monkeypatch):
    monkeypatch.setattr("jaxrobust.sampling.ensemble._MAX_VOTE_SAMPLES", 4000)
    monkeypatch.setattr("jaxrobust.sampling.ensemble._MAX_ROUND_VALUES", 1)
    images = make_images_with_vote_rates(np.full(30, 0.527), 0.12)
    batch = LabeledBatch(images, np.ones(30, int), None, derive_ids(images))
    ensemble = Ensemble.from_defense(SMOOTHING, None, None, 0.001)

    def score_top1(repeat_count):
        model = classify_brightness
        scorer = make_scorer(model, key, images, ensemble, SMOOTHING, repeat_count, 4096)
        return np.array([score.top1 for (score,) in scorer.score_candidates(batch, [images])])

    first_repeat = score_top1(1)
    np.testing.assert_array_equal(first_repeat, predict_smoothed(images, key).label == 1)
    assert set(score_top1(2) - first_repeat) == {-0.5, 0, 0.5}


def test_certify_derives_default_ids_from_images(key):
    images = CLOSE_VOTE_IMAGES
    options = {"threat": Threat(l2=0.01), "smoothing": SMOOTHING, "method": "fixed"}
    actual, expected = (
        certify(classify_brightness, images, key=key, ids=ids, max_draws=200, **options)
        for ids in (None, derive_ids(images))
    )
    assert actual.votes.counts == expected.votes.counts


@pytest.fixture(scope="module")
def marginal_images():
    """Images whose true robust radius is just above 0.1."""
    return make_images_with_vote_rates(special.ndtr(np.linspace(0.108, 0.118, 4) / 0.12), 0.12)


@pytest.fixture(scope="module")
def attack_result(marginal_images):
    options = {"threat": Threat(l2=0.1), "defense": SMOOTHING, "attacks": "fgsm", "checks": False}
    return attack(classify_brightness, marginal_images, [1] * 4, key=jax.random.key(0), **options)


def test_attack_derives_default_ids_from_images(marginal_images, attack_result):
    assert [row["id"] for row in attack_result.rows] == derive_ids(marginal_images).tolist()


@pytest.mark.numerical
def test_attacked_accuracy_is_not_below_certified_accuracy(marginal_images, attack_result, key):
    options = {"key": key, "threat": Threat(l2=0.1), "smoothing": SMOOTHING}
    assert certify(classify_brightness, marginal_images, [1] * 4, **options).certified_correct.all()
    assert attack_result.top1.all()
