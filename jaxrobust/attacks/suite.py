"""Runs the attacks, the baselines and the follow-ups on each image, and scores their candidates."""

import collections
import itertools
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import jax
import numpy as np

from jaxrobust.attacks.diagnostics import (
    FOLLOW_UP_KEY,
    GRADIENT_FAILURE_KEY,
    SKIPPED_KEY,
    ResultRow,
    get_gradient_failure,
    has_unusable_gradients,
)
from jaxrobust.attacks.estimators import MissingGradientError
from jaxrobust.attacks.options import AttackOptions
from jaxrobust.attacks.parameter_attacker import ParameterAttacker
from jaxrobust.attacks.pixel_attacker import PixelAttacker
from jaxrobust.attacks.registry import CLEAN, FALLBACK
from jaxrobust.attacks.scoring import Candidate, CandidateScorer, ImageResult, LabeledBatch
from jaxrobust.interfaces import Classifier

# For each image, the candidates of the attacks that did not run on all images, with one row each.
type _ExtraCandidates = list[dict[str, Candidate]]


class Attacker[Method](Protocol):
    """Generates the candidates for one kind of threat. Every candidate is within the threat."""

    @property
    def attacks(self) -> Mapping[str, Method]:
        """The attacks on every image, by name."""

    @property
    def block_size(self) -> int:
        """The number of images to attack at a time."""

    def prepare_images(self, images: np.ndarray) -> np.ndarray:
        """Returns the clean NHWC `images` as float32."""

    def run_attack(self, attack: Method, batch: LabeledBatch, /) -> Candidate:
        """Returns the strongest image that `attack` finds for each of `batch`, with its record."""

    def make_baselines(self, batch: LabeledBatch, names: Collection[str]) -> dict[str, Candidate]:
        """Returns the candidates that the checks compare with the attacks in `names`, by name."""

    def annotate_row(self, row: ResultRow) -> None:
        """Adds the keys that are specific to the threat to an image's result row."""


class AttackSuite:
    """The attacks of one `AttackOptions` on one model. `make_attack_suite` creates it.

    Attributes:
        class_count: The model's number of logits.
        forward_executor: The compiled model and defense that score the candidates.
        sample_targets: As in `CandidateScorer`.
    """

    def __init__(self, attacker: Attacker, options: AttackOptions, scorer: CandidateScorer) -> None:
        self._attacker = attacker
        self._options = options
        self._nondifferentiable_attacks: set[str] = set()
        self._scorer = scorer
        self.class_count = scorer.class_count
        self.forward_executor = scorer.executor
        self.sample_targets = scorer.sample_targets

    def run(self, batch: LabeledBatch) -> Iterator[ImageResult]:
        """Yields the result for each image of `batch`, in order."""
        block_size = self._attacker.block_size
        for start in range(0, len(batch.ids), block_size):
            block = batch.take_rows(slice(start, start + block_size))
            block = block._replace(images=self._attacker.prepare_images(block.images))
            for result in self._run_block(block):
                self._attacker.annotate_row(result.row)
                yield result

    def _run_block(self, batch: LabeledBatch) -> list[ImageResult]:
        attacks = self._attacker.attacks
        attack_candidates = {
            name: candidate
            for name, attack in attacks.items()
            if (candidate := self._run_attack(name, attack, batch))
        }
        candidates = attack_candidates | self._attacker.make_baselines(batch, attack_candidates)
        candidates[CLEAN] = Candidate(batch.images)

        extras: _ExtraCandidates = [{} for _ in batch.ids]
        if self._options.fallback is not None:
            indices = [
                index
                for index in range(len(batch.ids))
                if all(has_unusable_gradients(x.records[index]) for x in attack_candidates.values())
            ]
            self._attack_subset(FALLBACK, self._options.fallback, batch, indices, extras)
        failures = (
            self._run_follow_ups(batch, candidates, extras) if self._options.follow_ups else {}
        )

        results = self._score_candidates(batch, candidates, extras)
        for index, failure in failures.items():
            results[index].row[GRADIENT_FAILURE_KEY] = failure
        if skipped_names := [name for name in attacks if name not in attack_candidates]:
            for result in results:
                result.row[SKIPPED_KEY] = list(skipped_names)
        return results

    def _run_follow_ups(
        self, batch: LabeledBatch, candidates: Mapping[str, Candidate], extras: _ExtraCandidates
    ) -> dict[int, str]:
        """Adds the follow-ups to `extras`, and returns the gradient failures by image index."""
        first = candidates.get(next(iter(self._attacker.attacks)))
        failures = {
            index: failure
            for index in range(len(batch.ids))
            if (failure := get_gradient_failure(first.records[index] if first else None))
        }
        remaining = list(range(len(batch.ids)) if self._options.is_deterministic else failures)
        remaining = self._drop_successes(batch, remaining, candidates, extras)

        unchecked = [index for index in remaining if index not in failures]
        if unchecked:
            assert isinstance(self._attacker, PixelAttacker)
            subset = batch.take_rows(np.array(unchecked))
            is_misleading = self._attacker.detect_misleading_gradients(subset)
            failures |= dict.fromkeys(itertools.compress(unchecked, is_misleading), "misleading")

        for name, (attack, needs_gradient_failure) in self._options.follow_ups.items():
            indices = [
                index
                for index in remaining
                if (index in failures or not needs_gradient_failure) and name not in extras[index]
            ]
            if candidate := self._attack_subset(name, attack, batch, indices, extras):
                for record in candidate.records:
                    record[FOLLOW_UP_KEY] = True
                subset = batch.take_rows(np.array(indices))
                has_succeeded = self._scorer.compute_max_success(subset, [candidate.images]) == 1
                remaining = sorted({*remaining} - {*itertools.compress(indices, has_succeeded)})
        return failures

    def _drop_successes(
        self,
        batch: LabeledBatch,
        indices: Sequence[int],
        candidates: Mapping[str, Candidate],
        extras: _ExtraCandidates,
    ) -> list[int]:
        """Returns those of `indices` for whose image no candidate always succeeds."""
        remaining: list[int] = []
        for group, group_candidates in _group_candidates(indices, candidates, extras):
            images = [candidate.images for candidate in group_candidates.values()]
            max_success = self._scorer.compute_max_success(batch.take_rows(group), images)
            remaining += group[max_success < 1].tolist()
        return sorted(remaining)

    def _score_candidates(
        self, batch: LabeledBatch, candidates: Mapping[str, Candidate], extras: _ExtraCandidates
    ) -> list[ImageResult]:
        results: dict[int, ImageResult] = {}
        for group, group_candidates in _group_candidates(range(len(extras)), candidates, extras):
            group_results = self._scorer.select_and_score(batch.take_rows(group), group_candidates)
            results.update(zip(group, group_results, strict=True))
        return [results[index] for index in sorted(results)]

    def _attack_subset(
        self,
        name: str,
        attack: object,
        batch: LabeledBatch,
        indices: Sequence[int],
        extras: _ExtraCandidates,
    ) -> Candidate | None:
        """Returns `_run_attack` for the images at `indices`, if any, and adds it to `extras`."""
        if not indices:
            return None
        if candidate := self._run_attack(name, attack, batch.take_rows(np.array(indices))):
            for position, index in enumerate(indices):
                extras[index][name] = candidate.take_rows(np.array([position]))
        return candidate

    def _run_attack(self, name: str, attack: object, batch: LabeledBatch) -> Candidate | None:
        """Returns the attack's candidate, with the wall time for each image in its records.

        Returns None for a default attack whose gradient JAX cannot compute. A named one raises.
        """
        if name in self._nondifferentiable_attacks:
            return None
        start_time = time.perf_counter()
        try:
            images, records = self._attacker.run_attack(attack, batch)
        except MissingGradientError:
            if self._options.attacks is not None:
                raise
            self._nondifferentiable_attacks.add(name)
            return None
        seconds = round((time.perf_counter() - start_time) / len(batch.ids), 6)
        return Candidate(images, [record | {"seconds": seconds} for record in records])


def _group_candidates(
    indices: Iterable[int], candidates: Mapping[str, Candidate], extras: _ExtraCandidates
) -> Iterator[tuple[np.ndarray, dict[str, Candidate]]]:
    """Yields each group of `indices` that the same attacks ran on, with all of its candidates."""
    groups = collections.defaultdict(list)
    for index in indices:
        groups[tuple(extras[index])].append(index)
    for names, group in groups.items():
        group_candidates = {name: x.take_rows(np.array(group)) for name, x in candidates.items()}
        for name in names:
            rows = [extras[index][name] for index in group]
            images = np.concatenate([row.images for row in rows])
            group_candidates[name] = Candidate(images, [row.records[0] for row in rows])
        yield np.array(group), group_candidates


def make_attack_suite(
    model: Classifier, options: AttackOptions, key: jax.Array, image_count: int
) -> AttackSuite:
    """Compiles the forward pass of `model`, and returns the suite for the threat of `options`.

    Args:
        model: The classifier.
        options: The attacks and their scoring.
        key: A JAX random key.
        image_count: The total number of images, of which `AttackSuite.run` may get a subset. It
            determines the chunk sizes and the layout on the devices.
    """
    shape = (image_count, *options.image_shape)
    scorer = CandidateScorer(
        model,
        options.defense,
        key,
        shape,
        ensemble=options.ensemble,
        repeat_count=options.repeat_count,
        chunk_size=options.chunk_size,
    )
    attacker_class = ParameterAttacker if options.searches_parameters else PixelAttacker
    return AttackSuite(attacker_class(model, options, key, shape, scorer), options, scorer)
