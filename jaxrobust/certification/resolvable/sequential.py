"""The sequential test of a resolvable threat: betting, with all samples on the clean image."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxrobust.certification.base import ExecutorFactory, PerImageMethod, Request
from jaxrobust.certification.betting import Wealth, check_budget, compute_expected_gain
from jaxrobust.certification.geometric.allocation import compute_upper_rate
from jaxrobust.certification.resolvable.bounds import is_resolvable, make_resolvable_problem
from jaxrobust.certification.result import SELECTION_SAMPLE_COUNT, MethodOutcome, SelectedClass
from jaxrobust.runtime.rng import RngStream
from jaxrobust.sampling.forward import ForwardExecutor
from jaxrobust.sampling.scheduler import MAX_REQUEST_SIZE, Job, SampleRequest
from jaxrobust.threats.threat import Threat

_STEP_COUNT = 16  # The number of equally spaced threat sizes that are tested, besides size 0.
# A radius smaller than the threat may cost this many times the minimum cost of the full threat.
_RADIUS_BUDGET_RATIO = 10
_MIN_FAILURE_RATE_FRACTION = 0.04  # Of the failure rate that the threat tolerates.
_CACHED_STATE_COUNT = 2**14
_TYPICAL_SAMPLES_PER_IMAGE = 256


class _Bet(NamedTuple):
    """The guessed success rate and the sample count of one round."""

    guess: float
    sample_count: int


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class _SequentialState:
    """The test after some history of votes. Images with equal histories use one, unmodified.

    Attributes:
        wealth: One wealth for each level.
        sample_count: The samples of the test so far.
        failure_count: The failures among them and among those that selected the class.
        next_bet: The next round, or None if the test has ended.
    """

    wealth: Wealth
    sample_count: int
    failure_count: int
    next_bet: _Bet | None


class SequentialMethod(PerImageMethod):
    """Bets against nested hypotheses, for ever larger threats. Each sample counts for all of them.

    A level's null hypothesis is that the success rate is at most the u that its threat needs. A
    level is certified once its null and all below it are rejected. The lowest level whose null is
    true is fixed before the samples, so one α covers all levels.

    The state is a function of each round's success count, and few such histories are common, so
    the transitions are memoised.
    """

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.problem = make_resolvable_problem(request.threat, request.smoothing, request.alpha)
        self._level_sizes = np.linspace(0, self.span.max_distance, _STEP_COUNT + 1).tolist()
        self._tolerances = [self.problem.compute_tolerance(size) for size in self._level_sizes]
        budget, min_samples = check_budget(self._tolerances[-1], request.alpha, request.max_draws)
        radius_budget = min(max(_RADIUS_BUDGET_RATIO * min_samples, 1000), budget)
        self._budgets = np.array([radius_budget] * _STEP_COUNT + [budget])
        # Each level is a cell, and all samples are in the middle one, so they count for all.
        shifts = -special.ndtri([self._tolerances])
        wealth = Wealth([len(self._level_sizes)], shifts, request.alpha)
        self._get_first_state = functools.cache(functools.partial(self._make_state, wealth, 0))
        self._get_next_state = functools.lru_cache(_CACHED_STATE_COUNT)(self._apply_round)

    @staticmethod
    def supports(threat: Threat) -> bool:
        return is_resolvable(threat)

    def prepare(self, make_executor: ExecutorFactory, image_count: int | None) -> ForwardExecutor:
        # This test takes a few hundred samples per image. The other methods fill any chunk.
        sample_count = _TYPICAL_SAMPLES_PER_IMAGE * image_count if image_count else None
        return make_executor(
            self.request.smoothing, typical_request_size=50, sample_count=sample_count
        )

    def test_class(self, image: np.ndarray, selected: SelectedClass) -> Job[MethodOutcome]:
        """Samples until the top level is certified, or else the highest within its budget."""
        state = self._get_first_state(selected.failure_count)
        step = 0
        while state.next_bet is not None:
            votes = yield SampleRequest(RngStream.CERTIFY, step, state.next_bet.sample_count)
            state = self._get_next_state(state, int(np.count_nonzero(votes == selected.label)))
            step += 1
        level_count = [*state.wealth.is_rejected.tolist(), False].index(False)
        tolerated_failures = self._tolerances[-1] * (state.sample_count + SELECTION_SAMPLE_COUNT)
        return MethodOutcome(
            min_uncertified_distance=math.inf if level_count == len(self._level_sizes) else 0,
            sample_count=state.sample_count,
            has_low_votes=bool(state.failure_count >= tolerated_failures),
            certified_distance=self._level_sizes[level_count - 1] if level_count else None,
        )

    def _apply_round(self, state: _SequentialState, successes: int) -> _SequentialState:
        """Returns the state after `state.next_bet` had `successes` votes for the class."""
        assert state.next_bet is not None
        guess, size = state.next_bet
        wealth = state.wealth.copy()
        wealth.update(*(np.array([x]) for x in (_STEP_COUNT // 2, guess, size, successes)))
        failure_count = state.failure_count + size - successes
        return self._make_state(wealth, state.sample_count + size, failure_count)

    def _make_state(
        self, wealth: Wealth, sample_count: int, failure_count: int
    ) -> _SequentialState:
        next_bet = self._plan_round(wealth, sample_count, failure_count)
        return _SequentialState(wealth, sample_count, failure_count, next_bet)

    def _plan_round(self, wealth: Wealth, sample_count: int, failure_count: int) -> _Bet | None:
        """Returns the next round, or None to stop. This affects the cost, and not the validity."""
        deficits = np.where(wealth.is_rejected, 0, wealth.log_threshold - wealth.log_values)
        if not deficits.any():
            return None

        def compute_costs(success_rate: float) -> np.ndarray:
            """Returns the samples that each level and all below it would take."""
            gains = np.maximum(compute_expected_gain(success_rate, wealth.caps)[0], 1e-100)
            return np.maximum.accumulate(deficits / gains)

        total = sample_count + SELECTION_SAMPLE_COUNT
        upper_rate = min(float(compute_upper_rate(total, total - failure_count)), 1 - 1e-15)
        remaining = np.maximum(self._budgets - sample_count, 0)
        min_costs = compute_costs(upper_rate)
        (affordable,) = (min_costs <= remaining).nonzero()
        if not len(affordable) or not min_costs[level := int(affordable[-1])]:
            return None
        tolerance = self._tolerances[level]
        budget = int(remaining[level])
        deficit = max(wealth.log_threshold - float(wealth.log_values[level]), 0)
        # A high guess loses much where the rate is close to u, so expect more failures than were
        # observed, but never more than the remaining samples could distinguish from u.
        failure_std = math.sqrt(failure_count * (1 - failure_count / total))
        conservative_rate = (failure_count + failure_std) / total
        max_rate = tolerance - math.sqrt(2 * deficit * tolerance * (1 - tolerance) / budget)
        guess = 1 - max(min(conservative_rate, max_rate), _MIN_FAILURE_RATE_FRACTION * tolerance)
        size = max(math.ceil(compute_costs(guess)[level]), sample_count // 16)
        return _Bet(guess, min(size, total // 2, budget, MAX_REQUEST_SIZE))
