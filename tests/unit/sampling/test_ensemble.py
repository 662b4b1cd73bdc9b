import jax
import numpy as np
import pytest
from scipy import special

from jaxrobust import ABSTAIN, InputError, Smoothing
from jaxrobust.sampling.aggregation import compute_scores
from jaxrobust.sampling.ensemble import Ensemble, predict_label_and_rank, sum_scores
from tests.unit.sampling.helpers import LOGIT_SCALES


def make_scores(logits):
    return np.asarray(jax.jit(compute_scores)(np.float32(logits)))


def rank_all_classes(scores, rule):
    return [predict_label_and_rank(scores, rule, label) for label in range(scores.shape[-1])]


@pytest.mark.parametrize(
    ("defense", "samples", "rule", "expected"),
    [
        (None, None, None, Ensemble(1, "mean", None)),
        (None, 3, "vote", Ensemble(3, "vote", None)),
        (Smoothing(), None, None, Ensemble(1000, "vote", 0.001, 128_000)),
        (Smoothing(), 11, None, Ensemble(11, "vote", 0.001)),
        (Smoothing(), None, "mean", Ensemble(20, "mean", None)),
        (lambda keys, images: images, None, None, Ensemble(20, "mean", None)),
    ],
)
def test_from_defense_fills_in_defaults(defense, samples, rule, expected):
    assert Ensemble.from_defense(defense, samples, rule, 0.001) == expected


def test_from_defense_rejects_sample_count_that_always_abstains():
    with pytest.raises(InputError, match="at least 11"):
        Ensemble.from_defense(Smoothing(), 10, None, 0.001)


def test_unanimous_vote_passes_at_minimum_sample_count():
    ensemble = Ensemble.from_defense(Smoothing(), 11, None, 0.001)
    assert ensemble.select_by_vote(np.array([[0, 11], [0, 10]])).tolist() == [1, ABSTAIN]


@pytest.mark.numerical
@pytest.mark.parametrize("rule", ["mean", "vote"])
@pytest.mark.parametrize("scale", LOGIT_SCALES)
def test_ranks_follow_logits_for_any_scale(scale, rule):
    scores = make_scores(scale * np.array([[1.0, 4, 2, 3]] * 3))
    assert rank_all_classes(scores, rule) == [(1, 4), (1, 1), (1, 3), (1, 2)]


def test_ties_count_against_true_class():
    scores = make_scores([[-2, 0, 0, -9], [-2, -3, -3, 0], [np.nan] * 4])
    assert rank_all_classes(scores, "mean") == [(3, 4), (3, 3), (3, 3), (3, 1)]
    assert rank_all_classes(scores, "vote") == [(1, 4), (1, 1), (1, 3), (1, 2)]
    assert predict_label_and_rank(make_scores(np.zeros((3, 4))), "mean", 1) == (0, 4)


def test_label_and_rank_are_none_without_votes():
    assert predict_label_and_rank(make_scores(np.full((3, 4), np.nan)), "vote", 0) == (None, None)


@pytest.mark.numerical
def test_sum_scores_skips_samples_without_vote():
    scores = make_scores([[1, 2, 0], [np.nan, 0, 0], [-np.inf] * 3, [0, np.inf, -np.inf]])
    softmax_sums, logit_sums = sum_scores(scores[None])[:, 0]
    np.testing.assert_allclose(softmax_sums, np.add(special.softmax([1, 2, 0]), [0, 1, 0]))
    assert np.isfinite(logit_sums).all()
    assert logit_sums[1] == 0


@pytest.mark.parametrize("probabilities", [(0.5, 0.5), (0.33, 0.33, 0.33), (0.5, 0.49)])
def test_sequential_vote_error_is_bounded_by_alpha(probabilities, rng):
    """In a tie, every label is an error. Testing 8 times at `alpha` errs on over 20% of ties."""
    ensemble = Ensemble(20, "vote", 0.1, max_samples=2560)
    thresholds = np.cumsum(probabilities)

    def sample_votes(size):
        votes = np.searchsorted(thresholds, rng.random(size))
        return np.where(votes == len(probabilities), ABSTAIN, votes)

    counts = rng.multinomial(20, [*probabilities, 1 - sum(probabilities)], 1000)[:, :-1]
    job = ensemble.decide_votes(counts)
    readouts = None
    try:
        while True:
            readouts = {x: sample_votes(request.size) for x, request in job.send(readouts).items()}
    except StopIteration as finished:
        labels, _ = finished.value
    is_correct = (labels == 0) & (probabilities[0] > probabilities[1])
    assert np.mean((labels != ABSTAIN) & ~is_correct) <= 0.1
