"""The fixed-sample test, which gives the largest radius and votes that certify other threats."""

import functools
import math

import numpy as np

from jaxrobust.certification.base import PerImageMethod, Request
from jaxrobust.certification.betting import check_budget
from jaxrobust.certification.resolvable.bounds import (
    ResolvableProblem,
    is_resolvable,
    make_resolvable_problem,
)
from jaxrobust.certification.result import MethodOutcome, SelectedClass, VoteCount
from jaxrobust.runtime.rng import RngStream
from jaxrobust.sampling.scheduler import MAX_REQUEST_SIZE, Job, SampleRequest
from jaxrobust.sampling.statistics import compute_lower_bound
from jaxrobust.threats.threat import Threat


class FixedSampleMethod(PerImageMethod):
    """Counts the selected class's votes in `max_draws` samples of the clean image."""

    requires_selection_votes = False  # `Votes` needs a count for every image.

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.problem = make_resolvable_problem(request.threat, request.smoothing, request.alpha)
        tolerance = self.problem.compute_tolerance()
        self._sample_count, _ = check_budget(tolerance, request.alpha, request.max_draws)

    @staticmethod
    def supports(threat: Threat) -> bool:
        return is_resolvable(threat)

    def test_class(self, image: np.ndarray, selected: SelectedClass) -> Job[MethodOutcome]:
        successes = 0
        for first_index in range(0, self._sample_count, MAX_REQUEST_SIZE):
            size = min(MAX_REQUEST_SIZE, self._sample_count - first_index)
            votes = yield SampleRequest(RngStream.CERTIFY, 0, size, first_index=first_index)
            successes += int(np.count_nonzero(votes == selected.label))
        count = VoteCount(selected.label, successes, self._sample_count)
        return evaluate_vote_count(self.problem, count)


@functools.lru_cache(maxsize=4096)
def evaluate_vote_count(problem: ResolvableProblem, count: VoteCount) -> MethodOutcome:
    """Returns what the Clopper-Pearson bound on the success rate of `count` proves in `problem`."""
    max_failure_rate = 1 - float(compute_lower_bound(count.successes, count.draws, problem.alpha))
    tolerance = problem.compute_tolerance()
    return MethodOutcome(
        min_uncertified_distance=math.inf if max_failure_rate < tolerance else 0,
        sample_count=count.draws,
        has_low_votes=count.draws - count.successes >= tolerance * count.draws,
        certified_distance=problem.compute_radius(max_failure_rate) or None,
        votes=count,
    )
