"""Combines the samples of one image into one prediction, on the host."""

import dataclasses
import math
from collections.abc import Callable, Generator, Sequence
from typing import Self

import numpy as np
from scipy import special

from jaxrobust.errors import InputError, check_choice
from jaxrobust.interfaces import Defense, get_defense_properties
from jaxrobust.runtime.rng import RngStream
from jaxrobust.sampling.aggregation import ABSTAIN, count_class_votes
from jaxrobust.sampling.scheduler import MAX_REQUEST_SIZE, SampleRequest
from jaxrobust.validation import check_alpha, check_count

RULES = ("mean", "vote")
MAX_RANKED_SAMPLES = 10_000  # The largest ensemble whose scores are all kept, to rank the classes.
_DEFAULT_UNTESTED_SAMPLES = 20
_INITIAL_VOTE_SAMPLES = 1000
# With 8 tests, this resolves about the vote rates that certify's default of 100,000 samples does.
_MAX_VOTE_SAMPLES = 128_000
_MAX_ROUND_VALUES = 2**22  # The readouts of one round of `decide_votes`, over all of its images.
# A float32 softmax is unreliable for sums whose ratio is closer to 1, or that are smaller.
_MAX_RESOLVED_RATIO = 1 - 1e-4
_MIN_RESOLVED_SUM = 1e-30


@dataclasses.dataclass(frozen=True)
class Ensemble:
    """The number of samples in one prediction, and the rule that combines them.

    Attributes:
        samples: The number of samples of each image, or the initial number if `max_samples` is set.
        rule: One of `RULES`.
        alpha: The overall level of the vote's tests, if it has any.
        max_samples: If set, a vote that fails its test doubles its samples, up to this many, and is
            tested again. It is `samples` times a power of two.
    """

    samples: int
    rule: str
    alpha: float | None
    max_samples: int | None = None

    @classmethod
    def from_defense(
        cls, defense: Defense | None, samples: int | None, rule: str | None, alpha: float
    ) -> Self:
        """Returns the ensemble for these options of `predict`. None selects a default."""
        alpha = check_alpha(alpha)
        properties = get_defense_properties(defense)
        rule = check_choice("rule", rule or properties.aggregation_rule, RULES)
        if defense is None:
            return cls(1 if samples is None else check_count("samples", samples), rule, None)
        if rule != "vote" or not properties.abstains:
            samples = _DEFAULT_UNTESTED_SAMPLES if samples is None else samples
            return cls(check_count("samples", samples), rule, None)
        if samples is None:
            return cls(_INITIAL_VOTE_SAMPLES, rule, alpha, _MAX_VOTE_SAMPLES)
        samples = check_count("samples", samples)
        min_samples = math.ceil(1 - math.log2(alpha))
        if samples < min_samples:
            raise InputError(
                f"With samples={samples}, every vote would abstain at alpha={alpha:g}. "
                f"Use at least {min_samples}."
            )
        return cls(samples, rule, alpha)

    @property
    def test_count(self) -> int:
        """The largest number of tests of one vote."""
        return ((self.max_samples or self.samples) // self.samples).bit_length()

    def select_by_vote(self, counts: np.ndarray) -> np.ndarray:
        """Returns the label or ABSTAIN for each row of `counts`, by one of the vote's tests."""
        second, best = np.partition(counts, -2, axis=1)[:, -2:].T
        is_decided = best > 0
        if self.alpha is not None:
            is_decided &= (
                2 * special.bdtr(second, best + second, 0.5) <= self.alpha / self.test_count
            )
        return np.where(is_decided, counts.argmax(1), ABSTAIN)

    def decide_votes(
        self,
        counts: np.ndarray,
        stream: RngStream = RngStream.PREDICT,
        repeat: int = 0,
        to_votes: Callable[[np.ndarray], np.ndarray] = np.asarray,
        readout_size: int = 1,
    ) -> Generator[dict[int, SampleRequest], dict[int, np.ndarray], tuple[np.ndarray, np.ndarray]]:
        """In a batch job, samples each close vote until a test passes or `max_samples` is spent.

        Each test is at a sample count that is fixed in advance, and has an equal fraction of
        `alpha`. By the union bound, the probability that any of them passes with an incorrect label
        is at most `alpha`.

        Args:
            counts: The votes of the first `samples`, with shape (batch, classes). The votes of
                further samples are added to this array.
            stream: The random stream of the first `samples`.
            repeat: The index of this prediction among those of the same image and id.
            to_votes: Converts readouts to votes.
            readout_size: The numbers in one sample's readout.

        Returns:
            Each position's label or ABSTAIN, and its sample count.
        """
        labels = self.select_by_vote(counts)
        sample_counts = np.full(len(counts), self.samples)
        for test_index in range(1, self.test_count):
            positions = np.flatnonzero((labels == ABSTAIN) & counts.any(1)).tolist()
            if not positions:
                break
            stop = self.samples << test_index
            size = _MAX_ROUND_VALUES // (len(positions) * readout_size)
            size = min(max(size, self.samples), MAX_REQUEST_SIZE)
            for start in range(stop // 2, stop, size):
                # Step 0 holds the first `samples` of every repeat.
                request = SampleRequest(
                    stream, 1 + repeat, min(size, stop - start), first_index=start
                )
                readouts = yield dict.fromkeys(positions, request)
                for position in positions:
                    counts[position] += count_class_votes(
                        to_votes(readouts[position]), counts.shape[1]
                    )
            labels[positions] = self.select_by_vote(counts[positions])
            sample_counts[positions] = stop
        return labels, sample_counts


def sum_scores(scores: np.ndarray) -> np.ndarray:
    """Sums the softmax and the logits over the samples that have a vote.

    Where the float32 softmax nearly ties or underflows, it is recomputed in float64.

    Args:
        scores: The output of `compute_scores`, with shape (ensembles, samples, 2, classes).

    Returns:
        Both sums, with shape (2, ensembles, classes). The second breaks the ties of the first.
    """
    sums = scores.sum(1, dtype=float).swapaxes(0, 1)
    second, best = np.partition(sums[0], -2, axis=1)[:, -2:].T
    is_unresolved = (second > _MAX_RESOLVED_RATIO * best) | (sums[0].min(1) < _MIN_RESOLVED_SUM)
    if is_unresolved.any():
        softmax, logits = np.moveaxis(scores[is_unresolved], 2, 0)
        exponentials = np.exp(logits, dtype=float)
        exponentials *= (softmax.any(2) / exponentials.sum(2))[..., None]
        sums[0, is_unresolved] = exponentials.sum(1)
    return sums


def get_votes(scores: np.ndarray) -> np.ndarray:
    """Returns each sample's class or ABSTAIN, from the output of `compute_scores`."""
    best = scores[..., 1, :].argmax(-1)
    has_vote = np.take_along_axis(scores[..., 0, :], best[..., None], -1)[..., 0] > 0
    return np.where(has_vote, best, ABSTAIN)


def count_votes(scores: np.ndarray) -> np.ndarray:
    """Returns each ensemble's votes for each class, for `scores` as in `sum_scores`."""
    ensemble_count, *_, class_count = scores.shape
    votes = get_votes(scores)
    indices = (votes + class_count * np.arange(ensemble_count)[:, None])[votes != ABSTAIN]
    counts = np.bincount(indices, minlength=ensemble_count * class_count)
    return counts.reshape(ensemble_count, class_count)


def select_by_mean(sums: np.ndarray) -> np.ndarray:
    """Returns each ensemble's best class by `sum_scores`, or ABSTAIN if no sample had a vote."""
    softmax_sums, logit_sums = sums
    best = softmax_sums.max(1)
    labels = np.where(softmax_sums == best[:, None], logit_sums, -np.inf).argmax(1)
    return np.where(best > 0, labels, ABSTAIN)


def rank_true_labels(
    sort_keys: Sequence[np.ndarray], labels: np.ndarray, true_labels: np.ndarray
) -> np.ndarray:
    """Returns each true class's rank from 1. It is meaningless where the label is ABSTAIN.

    The label comes first. The other classes are in descending lexicographic order of `sort_keys`,
    each of shape (ensembles, classes), and a tie counts against the true class. `labels` and
    `true_labels` have shape (ensembles,).
    """
    rows = np.arange(len(labels))
    ranks_higher = np.ones(sort_keys[0].shape, bool)
    for sort_key in reversed(sort_keys):
        true_key = sort_key[rows, true_labels, None]
        ranks_higher = (sort_key > true_key) | ((sort_key == true_key) & ranks_higher)
    ranks_higher[rows, np.maximum(labels, 0)] = True
    return np.where(labels == true_labels, 1, ranks_higher.sum(1))


def predict_label_and_rank(
    scores: np.ndarray, rule: str, true_label: int
) -> tuple[int | None, int | None]:
    """Returns one ensemble's label and the true class's rank from 1, without a test.

    The label is the lowest of the best classes. Below it, equal votes are ordered by mean softmax
    and then by mean logit. Both values are None if no sample had a vote.

    Args:
        scores: The output of `compute_scores`, with shape (samples, 2, classes).
        rule: One of `RULES`.
        true_label: The class to rank.
    """
    sums = sum_scores(scores[None])
    if rule == "vote":
        counts = count_votes(scores[None])
        labels = Ensemble(len(scores), rule, None).select_by_vote(counts)
        sort_keys = [counts, *sums]
    else:
        labels = select_by_mean(sums)
        sort_keys = [*sums]
    if labels[0] == ABSTAIN:
        return None, None
    return int(labels[0]), int(rank_true_labels(sort_keys, labels, np.array([true_label]))[0])
