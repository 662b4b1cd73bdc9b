"""Certifies a translation exactly, by classifying every integer shift."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial
from scipy import special

from jaxrobust.certification.base import CertificationMethod, ExecutorFactory, Request
from jaxrobust.certification.result import Certificate, MethodOutcome
from jaxrobust.defenses import Smoothing
from jaxrobust.errors import InputError
from jaxrobust.runtime.batching import ceil_div
from jaxrobust.runtime.rng import RngStream
from jaxrobust.sampling.aggregation import ABSTAIN
from jaxrobust.sampling.forward import ForwardExecutor
from jaxrobust.sampling.scheduler import MAX_REQUEST_SIZE, Job, SampleRequest, run_jobs
from jaxrobust.threats.application import apply_threat
from jaxrobust.threats.threat import Threat, check_translation, list_shifts

_FIRST_ROUND_SIZE = 32
_MIN_VOTE_RATE = 0.5 + 1e-4  # The margin covers the float32 noise that `predict` samples.


class _ShiftResults(NamedTuple):
    """The predictions at a threat's shifts.

    Attributes:
        label: The class at the zero shift.
        keeps_label: Whether each shift has that class. It may cover only the shortest shifts.
        sample_count: The number of forward passes.
    """

    label: int
    keeps_label: np.ndarray
    sample_count: int


class EnumerationMethod(CertificationMethod):
    """Certifies the model itself, or the exact smoothed classifier of a wrap translation."""

    requires_smoothing = False

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        threat = request.threat
        smoothing = request.smoothing
        if smoothing and not (threat.wraps and list(smoothing.laws) == ["translation"]):
            raise InputError(
                "Enumeration takes smoothing=None, or a wrap translation with "
                f"Smoothing(translation=...) alone; got {threat} and {smoothing}."
            )
        check_translation(threat)

    @staticmethod
    def supports(threat: Threat) -> bool:
        return threat.parts == ("translation",)

    def prepare(self, make_executor: ExecutorFactory, image_count: int | None) -> ForwardExecutor:
        smoothing = self.request.smoothing
        # The shifts are enumerated, so only the circular mask remains of the smoothing.
        defense = Smoothing(disc=smoothing.disc) if smoothing else None
        render = Partial(_render_shift, self.request.threat.wraps)
        return make_executor(
            defense, typical_request_size=50, render=render, neutral_parameters=(0, 0)
        )

    def run(
        self, executor: ForwardExecutor, images: np.ndarray, ids: np.ndarray
    ) -> Iterator[tuple[int, Certificate]]:
        return run_jobs(executor, images, ids, self._certify_image)

    def _certify_image(self, _: int, image: np.ndarray) -> Job[Certificate]:
        shifts = list_shifts(self.request.threat, image.shape)
        if smoothing := self.request.smoothing:
            results = yield from _classify_smoothed(shifts, image.shape, smoothing.translation)
        else:
            results = yield from _classify_unsmoothed(shifts)
        failed_shifts = shifts[: len(results.keeps_label)][~results.keeps_label]
        distance = np.hypot(*failed_shifts.T).min(initial=math.inf)
        outcome = MethodOutcome(distance, results.sample_count, has_low_votes=True)
        return Certificate.from_outcome(self.span, results.label, outcome, selection_sample_count=0)


def _classify_unsmoothed(shifts: np.ndarray) -> Job[_ShiftResults]:
    """Classifies `shifts`, shortest first and in growing rounds, until the class changes."""
    votes = np.empty(0, int)
    while len(votes) < len(shifts) and np.all(votes == votes[:1]):
        rows = shifts[len(votes) :][: np.clip(len(votes), _FIRST_ROUND_SIZE, MAX_REQUEST_SIZE)]
        votes = np.append(votes, (yield SampleRequest(RngStream.CERTIFY, 0, len(rows), rows)))
    return _ShiftResults(int(votes[0]), (votes == votes[0]) & (votes != ABSTAIN), len(votes))


def _classify_smoothed(
    shifts: np.ndarray, image_shape: tuple[int, ...], sigma: float
) -> Job[_ShiftResults]:
    """Returns the smoothed predictions at `shifts`, under wrapped noise of `sigma` pixels.

    The votes at all distinct shifts, weighted by the noise, give each shift's exact vote rate.
    """
    grid_shape = image_shape[:2]
    all_shifts = np.argwhere(np.ones(grid_shape))
    readouts = []
    for rows in np.array_split(all_shifts, ceil_div(len(all_shifts), MAX_REQUEST_SIZE)):
        readouts.append((yield SampleRequest(RngStream.CERTIFY, 0, len(rows), rows)))
    votes = np.concatenate(readouts).reshape(grid_shape)
    vertical, horizontal = (_make_transition_matrix(length, sigma) for length in grid_shape)
    has_vote = votes != ABSTAIN
    weights = np.outer(vertical[0], horizontal[0])
    label = int(np.bincount(votes[has_vote], weights[has_vote], 1).argmax())
    rates = vertical @ (votes == label) @ horizontal.T
    return _ShiftResults(label, rates[tuple((shifts % grid_shape).T)] > _MIN_VOTE_RATE, votes.size)


def _make_transition_matrix(length: int, sigma: float) -> np.ndarray:
    """Returns at (i, j) the probability that the rounded, wrapped noise takes the shift i to j."""
    steps = np.arange(-math.ceil(9 * sigma), math.ceil(9 * sigma) + 1)
    probabilities = special.ndtr((steps + 0.5) / sigma) - special.ndtr((steps - 0.5) / sigma)
    indices = np.arange(length)
    return np.bincount(steps % length, probabilities, length)[indices - indices[:, None]]


def _render_shift(wrap: bool, image: jax.Array, shift: jax.Array) -> jax.Array:
    return apply_threat(image, {"translation": shift}, wrap=wrap)
