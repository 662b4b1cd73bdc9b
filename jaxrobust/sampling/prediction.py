"""`predict`, and the other predictions of a classifier with a random defense."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxrobust.interfaces import Classifier, Defense, get_defense_properties
from jaxrobust.runtime.rng import RngStream
from jaxrobust.sampling.aggregation import ABSTAIN, compute_scores, compute_votes, count_class_votes
from jaxrobust.sampling.ensemble import (
    RULES,
    Ensemble,
    predict_label_and_rank,
    select_by_mean,
    sum_scores,
)
from jaxrobust.sampling.forward import ForwardExecutor
from jaxrobust.sampling.scheduler import (
    MAX_REQUEST_SIZE,
    BatchJob,
    Job,
    SampleRequest,
    choose_batch_size,
    request_from_all,
    run_batch_jobs,
    run_jobs,
)
from jaxrobust.validation import check_ids, check_images

type _ImageResult = tuple[int, np.ndarray, int]  # Label, summed votes or softmax, sample count.


@dataclasses.dataclass(frozen=True, eq=False)
class Prediction:
    """The result of `predict`, with one entry for each image.

    Attributes:
        label: The class, or `ABSTAIN`.
        scores: Each class's fraction of the votes, or its mean softmax; shape (images, classes).
        forward_passes: The number of samples classified.
    """

    label: np.ndarray
    scores: np.ndarray
    forward_passes: np.ndarray

    @property
    def abstained(self) -> np.ndarray:
        """Whether each label is `ABSTAIN`."""
        return self.label == ABSTAIN


def predict(
    model: Classifier,
    images: ArrayLike,
    *,
    key: jax.Array,
    defense: Defense | None = None,
    samples: int | None = None,
    rule: str | None = None,
    alpha: float = 0.001,
    ids: ArrayLike | None = None,
    unclipped: bool = False,
    chunk_size: int | None = None,
) -> Prediction:
    """Classifies images with a defense.

    Under the rule "vote", the label is the class with the most votes, unless a two-sided binomial
    test against the second class is not significant (Cohen et al., ICML 2019). The probability of a
    label other than the smoothed classifier's is then at most `alpha`. With a `Barrage` there is no
    test, and a tie goes to the lowest class. Under "mean" the label is the class with the highest
    mean softmax, or in a tie the highest mean logit. A sample with NaN logits counts for no class.

    Args:
        model: Maps NHWC images in pixel units to logits, each image independently.
        images: NHWC, as uint8 or as floats in [0, 1].
        key: A JAX random key.
        defense: A `Smoothing`, a `Barrage`, or any `(keys, images) -> images` with one key for
            each image.
        samples: The exact number of samples per image. By default a tested vote takes 1,000, and
            doubles them until the test passes, up to 128,000. The default is 20 otherwise, and 1
            if there is no defense.
        rule: "vote", the default with `Smoothing`, or "mean", the default otherwise.
        alpha: The level of the test under "vote". Without `samples`, it is split over 8 tests.
        ids: Distinct integers that select each image's noise. The default is a checksum of its
            pixels, so calls in a loop use independent samples for different images.
        unclipped: Accept floats outside [0, 1], such as images after a change of brightness.
        chunk_size: The samples that a device handles at once. It affects only speed and memory.

    Returns:
        The label, scores and sample count of each image.
    """
    images = check_images(images, unclipped=unclipped)
    get_defense_properties(defense).check_for_scoring(images)
    ids = check_ids(ids, images)
    ensemble = Ensemble.from_defense(defense, samples, rule, alpha)
    samples = ensemble.samples
    rule = ensemble.rule
    executor = ForwardExecutor(
        model,
        defense,
        key,
        images.shape[1:],
        typical_request_size=samples,
        sample_count=len(images) * samples,
        chunk_size=chunk_size,
        readout=compute_votes if rule == "vote" else compute_scores,
    )
    readout_size = 1 if rule == "vote" else 2 * executor.class_count
    request_size = max(MAX_REQUEST_SIZE // readout_size, executor.total_size)
    requests = [
        SampleRequest(RngStream.PREDICT, 0, min(request_size, samples - start), first_index=start)
        for start in range(0, samples, request_size)
    ]

    def predict_by_vote(_: slice, batch: np.ndarray) -> BatchJob[_ImageResult]:
        counts = np.zeros((len(batch), executor.class_count), int)
        for request in requests:
            readouts = yield from request_from_all(request, len(batch))
            counts += [count_class_votes(row, executor.class_count) for row in readouts]
        labels, sample_counts = yield from ensemble.decide_votes(counts)
        return list(zip(labels, counts, sample_counts, strict=True))

    def predict_by_mean(_: slice, batch: np.ndarray) -> BatchJob[_ImageResult]:
        sums = np.zeros((2, len(batch), executor.class_count))
        for request in requests:
            sums += sum_scores((yield from request_from_all(request, len(batch))))
        return list(zip(select_by_mean(sums), sums[0], [samples] * len(batch), strict=True))

    batch_size = choose_batch_size(executor, min(request_size, samples) * readout_size)
    make_job = predict_by_vote if rule == "vote" else predict_by_mean
    labels, sample_counts = np.zeros((2, len(images)), int)
    totals = np.zeros((len(images), executor.class_count))
    for index, result in run_batch_jobs(executor, images, ids, make_job, batch_size):
        labels[index], totals[index], sample_counts[index] = result
    return Prediction(labels, totals / sample_counts[:, None], sample_counts)


def estimate_labels(executor: ForwardExecutor, images: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Returns each image's class from three samples that no result uses, with no guarantee.

    Args:
        executor: One whose readout is `compute_votes` or `compute_scores`.
        images: NHWC, as uint8 or floats.
        ids: The image ids, with shape (images,).
    """

    def estimate_label(_index: int, _image: np.ndarray) -> Job[int]:
        readouts = yield SampleRequest(RngStream.PROBE, step=1, size=3)
        if readouts.ndim == 1:
            return int(count_class_votes(readouts, executor.class_count).argmax())
        return int(sum_scores(readouts[None])[0].argmax())

    labels = dict(run_jobs(executor, images, ids, estimate_label))
    return np.array([labels[index] for index in range(len(images))])


class RankedPredictions(NamedTuple):
    """The result of `rank_ensembles`. Both fields are indexed [rule][image][ensemble].

    Attributes:
        labels: The predicted class, or None if no sample had a vote.
        ranks: The true class's rank from 1, or None likewise.
    """

    labels: dict[str, list[list[int | None]]]
    ranks: dict[str, list[list[int | None]]]


def make_ranking_executor(
    model: Classifier,
    defense: Defense | None,
    key: jax.Array,
    image_shape: tuple[int, ...],
    chunk_size: int | None = None,
) -> ForwardExecutor:
    """Returns an executor for `rank_ensembles`. The arguments are those of `ForwardExecutor`."""
    return ForwardExecutor(
        model,
        defense,
        key,
        image_shape,
        typical_request_size=1,
        chunk_size=chunk_size,
        readout=compute_scores,
    )


def rank_ensembles(
    executor: ForwardExecutor,
    images: np.ndarray,
    ids: np.ndarray,
    true_labels: np.ndarray,
    ensemble_sizes: Sequence[int],
) -> RankedPredictions:
    """Returns each image's label and true rank for each rule and ensemble size, without a test.

    An ensemble of size n is the first n samples of `predict` with the same key and id.

    Args:
        executor: A result of `make_ranking_executor`.
        images: NHWC, as uint8 or floats.
        ids: The image ids, with shape (images,).
        true_labels: The classes to rank, with shape (images,).
        ensemble_sizes: Sample counts, each from 1 to `MAX_RANKED_SAMPLES`.
    """
    request = SampleRequest(RngStream.PREDICT, step=0, size=max(ensemble_sizes))

    def collect_scores(_index: int, _image: np.ndarray) -> Job[np.ndarray]:
        return (yield request)

    result = RankedPredictions(
        labels={rule: [[] for _ in ids] for rule in RULES},
        ranks={rule: [[] for _ in ids] for rule in RULES},
    )
    for index, scores in run_jobs(executor, images, ids, collect_scores):
        for rule in RULES:
            for size in ensemble_sizes:
                label, rank = predict_label_and_rank(scores[:size], rule, true_labels[index])
                result.labels[rule][index].append(label)
                result.ranks[rule][index].append(rank)
    return result
