"""Selects among candidate images on one set of samples, and scores them on an independent set."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.attacks.constraints import Ball
from jaxrobust.attacks.diagnostics import AttackRecord, ResultRow
from jaxrobust.attacks.task import Task
from jaxrobust.interfaces import Classifier, Defense
from jaxrobust.runtime.batching import map_in_batches
from jaxrobust.runtime.rng import RngStream, derive_sample_key, make_root_key
from jaxrobust.sampling.aggregation import ABSTAIN, compute_scores
from jaxrobust.sampling.ensemble import (
    Ensemble,
    count_votes,
    get_votes,
    rank_true_labels,
    select_by_mean,
    sum_scores,
)
from jaxrobust.sampling.forward import ForwardExecutor
from jaxrobust.sampling.scheduler import (
    MAX_REQUEST_SIZE,
    BatchJob,
    SampleRequest,
    choose_batch_size,
    request_from_all,
    run_batch_jobs,
)

_TYPICAL_CANDIDATE_COUNT = 4  # For each image.
_TARGET_BATCH_SIZE = 256


class LabeledBatch(NamedTuple):
    """NHWC images with their true classes, their target classes if any, and their ids."""

    images: np.ndarray
    labels: np.ndarray
    targets: np.ndarray | None
    ids: np.ndarray

    def take_rows(self, indices: slice | np.ndarray) -> LabeledBatch:
        """Returns the batch of the images at `indices`."""
        targets = None if self.targets is None else self.targets[indices]
        return LabeledBatch(self.images[indices], self.labels[indices], targets, self.ids[indices])

    def make_task(self, keys: jax.Array, norm: str, radius: float) -> Task:
        """Returns the task of attacking the images within `radius`, with one key for each."""
        labels = self.labels if self.targets is None else self.targets
        ball = Ball(jax.device_put(self.images), jnp.float32(radius), norm)
        return Task(ball, jax.device_put(labels.astype(np.int32)), keys, self.targets is not None)


class Candidate(NamedTuple):
    """The NHWC output of an attack or a baseline. Only an attack has a record for each image."""

    images: np.ndarray
    records: Sequence[AttackRecord] = ()

    def take_rows(self, indices: np.ndarray) -> Candidate:
        """Returns the candidate for the images at `indices`."""
        records = [self.records[index] for index in indices] if self.records else ()
        return Candidate(self.images[indices], records)


class CandidateSelection(NamedTuple):
    """The index of each image's strongest candidate against top-1, and against top-5."""

    top1: np.ndarray
    top5: np.ndarray


class CandidateScore(NamedTuple):
    """The outcome of the repeated predictions of one candidate for one image.

    Attributes:
        top1: The fraction of predictions that are correct.
        top5: The fraction with the true class among the first five.
        success: The fraction that equal the target, or without one, that are incorrect.
        abstained: The fraction that abstain, by the vote's test or for NaN logits.
        margin: The margin in the logarithm of the mean softmax, positive for a success.
        logit_margin: The same in the summed logits, to break ties in `margin`.
    """

    top1: float
    top5: float
    success: float
    abstained: float
    margin: float
    logit_margin: float


class ImageResult(NamedTuple):
    """An image's strongest candidate against top-1, that against top-5, and its result row."""

    image: np.ndarray
    top5_image: np.ndarray
    row: ResultRow


class CandidateScorer:
    """Predicts each candidate repeatedly, as `predict` does, on samples that no attack has used.

    Args:
        model: The classifier.
        defense: The defense, or None.
        key: A JAX random key.
        shape: The NHWC shape of all the images, which determines the default chunk size.
        ensemble: How the samples of one prediction are aggregated.
        repeat_count: The number of predictions of each candidate.
        chunk_size: The number of samples on one device at a time, or None for the default.

    Attributes:
        executor: The compiled model and defense.
        class_count: The model's number of logits.
        identity: As in `ForwardExecutor`.
    """

    def __init__(
        self,
        model: Classifier,
        defense: Defense | None,
        key: jax.Array,
        shape: tuple[int, ...],
        *,
        ensemble: Ensemble,
        repeat_count: int,
        chunk_size: int | None,
    ) -> None:
        self._ensemble = ensemble
        self._repeat_count = repeat_count
        self._key = make_root_key(key)
        self.executor = ForwardExecutor(
            model,
            defense,
            key,
            shape[1:],
            typical_request_size=1 if defense is None else 16,
            sample_count=shape[0] * _TYPICAL_CANDIDATE_COUNT * ensemble.samples * repeat_count,
            chunk_size=chunk_size,
            readout=compute_scores,
        )
        self.class_count = self.executor.class_count
        self.identity = self.executor.identity
        max_repeats = MAX_REQUEST_SIZE // (self.class_count * ensemble.samples)
        self._repeats_per_request = min(max(max_repeats, 1), repeat_count)

    def sample_targets(self, labels: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Returns a uniform incorrect class for each image, from only the key and its id."""
        sample_offsets = functools.partial(_sample_class_offsets, self._key, self.class_count)
        offsets = map_in_batches(sample_offsets, _TARGET_BATCH_SIZE, ids.astype(np.int32))
        return (labels + offsets) % self.class_count

    def select_and_score(
        self, batch: LabeledBatch, candidates: Mapping[str, Candidate]
    ) -> Iterator[ImageResult]:
        """Yields each image's strongest candidates, and a row with the scores of all of them."""
        names = list(candidates)
        images = [candidate.images for candidate in candidates.values()]
        selection = self.select_candidates(batch, images)
        for index, image_scores in enumerate(self.score_candidates(batch, images)):
            scores = {
                name: {
                    "top1": score.top1,
                    "top5": score.top5,
                    "success": score.success,
                    "abstained": score.abstained,
                }
                for name, score in zip(names, image_scores, strict=True)
            }
            top1_name = names[selection.top1[index]]
            top5_name = names[selection.top5[index]]
            row = {
                "id": int(batch.ids[index]),
                "true_label": int(batch.labels[index]),
                "target": None if batch.targets is None else int(batch.targets[index]),
                "chosen": top1_name,
                "chosen_top5": top5_name,
                **scores[top1_name],
                "top5": scores[top5_name]["top5"],
                "scores": scores,
                "attacks": {name: x.records[index] for name, x in candidates.items() if x.records},
            }
            yield ImageResult(
                candidates[top1_name].images[index], candidates[top5_name].images[index], row
            )

    def select_candidates(
        self, batch: LabeledBatch, candidates: Sequence[np.ndarray]
    ) -> CandidateSelection:
        """Returns each image's most successful candidate, and that with the lowest top-5 score.

        A tie selects the first. With targets, both are the most successful.

        Args:
            batch: The clean images.
            candidates: Arrays with the shape of `batch.images`.
        """
        if len(candidates) == 1:
            return CandidateSelection(*np.zeros((2, len(batch.ids)), int))
        scores = self._compute_scores(RngStream.SELECT, batch, candidates)

        def select_strongest(ranks_by_top5: bool) -> np.ndarray:
            sort_keys = (
                [
                    (-x.top5 if ranks_by_top5 else 0, x.success, x.margin, x.logit_margin)
                    for x in row
                ]
                for row in scores
            )
            return np.array([row.index(max(row)) for row in sort_keys])

        return CandidateSelection(select_strongest(False), select_strongest(batch.targets is None))

    def score_candidates(
        self, batch: LabeledBatch, candidates: Sequence[np.ndarray]
    ) -> list[list[CandidateScore]]:
        """Returns each image's score for each candidate. The first repeat equals `predict`."""
        return self._compute_scores(RngStream.PREDICT, batch, candidates)

    def compute_max_success(
        self, batch: LabeledBatch, candidates: Sequence[np.ndarray]
    ) -> np.ndarray:
        """Returns each image's highest success rate among `candidates`, on selection's samples."""
        scores = self._compute_scores(RngStream.SELECT, batch, candidates)
        return np.array([max(score.success for score in row) for row in scores])

    def compute_logit_margins(
        self, batch: LabeledBatch, candidates: Sequence[np.ndarray]
    ) -> np.ndarray:
        """Returns `CandidateScore.logit_margin` of one sample, with shape (images, candidates)."""

        def make_job(labels: np.ndarray, targets: np.ndarray | None) -> BatchJob[float]:
            readouts = yield from request_from_all(
                SampleRequest(RngStream.SELECT, 0, 1), len(labels)
            )
            sums = sum_scores(readouts.reshape(-1, 1, 2, self.class_count))
            return _compute_margins(sums, labels, targets)[1].tolist()

        return np.array(self._run_jobs(make_job, batch, candidates))

    def _compute_scores(
        self, stream: RngStream, batch: LabeledBatch, candidates: Sequence[np.ndarray]
    ) -> list[list[CandidateScore]]:
        return self._run_jobs(functools.partial(self._score_batch, stream), batch, candidates)

    def _run_jobs[Result](
        self,
        make_labeled_job: Callable[[np.ndarray, np.ndarray | None], BatchJob[Result]],
        batch: LabeledBatch,
        candidates: Sequence[np.ndarray],
    ) -> list[list[Result]]:
        """Returns each image's result for each candidate. A job gets their labels and targets."""
        candidate_count = len(candidates)
        images = np.stack(candidates, 1).reshape(-1, *batch.images.shape[1:])
        labels = batch.labels.repeat(candidate_count)
        targets = None if batch.targets is None else batch.targets.repeat(candidate_count)
        ids = batch.ids.repeat(candidate_count)

        def make_job(rows: slice, _: np.ndarray) -> BatchJob[Result]:
            job_targets = None if targets is None else targets[rows]
            return make_labeled_job(labels[rows], job_targets)

        readout_values = self._repeats_per_request * self._ensemble.samples * 2 * self.class_count
        batch_size = choose_batch_size(self.executor, readout_values)
        scores = dict(run_batch_jobs(self.executor, images, ids, make_job, batch_size))
        return [
            [scores[index] for index in range(start, start + candidate_count)]
            for start in range(0, len(ids), candidate_count)
        ]

    def _score_batch(
        self, stream: RngStream, labels: np.ndarray, targets: np.ndarray | None
    ) -> BatchJob[CandidateScore]:
        """Scores one candidate for each of `labels`, with all of a request's repeats at once."""
        ensemble = self._ensemble
        class_count = self.class_count
        image_count = len(labels)
        event_counts = np.zeros((4, image_count))  # For the first four fields of a score.
        sums = np.zeros((2, image_count, class_count))  # Of the softmax and of the logits.
        for first_repeat in range(0, self._repeat_count, self._repeats_per_request):
            repeats = min(self._repeats_per_request, self._repeat_count - first_repeat)
            request = SampleRequest(
                stream, 0, repeats * ensemble.samples, first_index=first_repeat * ensemble.samples
            )
            readouts = yield from request_from_all(request, image_count)
            readouts = readouts.reshape(-1, ensemble.samples, 2, class_count)
            repeat_sums = sum_scores(readouts)
            sums += repeat_sums.reshape(2, image_count, repeats, class_count).sum(2)
            if ensemble.rule == "vote":
                counts = count_votes(readouts)
                predictions = ensemble.select_by_vote(counts)
                sort_keys = [counts, *repeat_sums]
                for offset in range(repeats if ensemble.max_samples else 0):
                    predictions[offset::repeats], _ = yield from ensemble.decide_votes(
                        counts[offset::repeats],
                        stream,
                        first_repeat + offset,
                        get_votes,
                        2 * class_count,
                    )
            else:
                predictions = select_by_mean(repeat_sums)
                sort_keys = [*repeat_sums]
            ranks = rank_true_labels(sort_keys, predictions, labels.repeat(repeats))
            ranks = ranks.reshape(image_count, repeats)
            predictions = predictions.reshape(image_count, repeats)
            is_correct = predictions == labels[:, None]
            abstained = predictions == ABSTAIN
            succeeded = ~is_correct if targets is None else predictions == targets[:, None]
            event_counts += np.sum([is_correct, (ranks <= 5) & ~abstained, succeeded, abstained], 2)
        columns = [*event_counts / self._repeat_count, *_compute_margins(sums, labels, targets)]
        return [CandidateScore(*row) for row in np.transpose(columns).tolist()]


def _compute_margins(
    sums: np.ndarray, labels: np.ndarray, targets: np.ndarray | None
) -> np.ndarray:
    """Returns both margins of `CandidateScore`, as (2, images), from softmax and logit `sums`."""
    scores = np.stack([np.log(sums[0] + 1e-300), sums[1]])
    is_label = np.arange(sums.shape[2]) == (labels if targets is None else targets)[:, None]
    margins = np.where(is_label, -np.inf, scores).max(2) - scores[:, is_label]
    return margins if targets is None else -margins


@jax.jit
def _sample_class_offsets(key: jax.Array, class_count: int, ids: jax.Array) -> jax.Array:
    keys = jax.vmap(functools.partial(derive_sample_key, key, RngStream.TARGET))(ids)
    return jax.vmap(lambda key: jax.random.randint(key, (), 1, class_count, jnp.int32))(keys)
