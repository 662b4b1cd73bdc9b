"""Gradient-free searches over a threat's parameters, as jobs for the sampling scheduler."""

import dataclasses
import itertools

import numpy as np
from scipy import special

from jaxrobust.runtime.batching import ceil_div
from jaxrobust.runtime.rng import RngStream
from jaxrobust.sampling.scheduler import MAX_REQUEST_SIZE, Job, SampleRequest
from jaxrobust.threats.parameter_space import ParameterSpace

# A search's index selects its random keys, so the order is frozen.
SEARCHES = ("random", "random_plus", "pgd", "grid", "grid_top5")
LOCAL_SEARCHES = ("random_plus", "pgd")  # These start from a tenth as many points.

_MAX_REQUEST_LOGITS = 2**22
_REDUCTION_FACTOR = 4  # One in this many points is evaluated again, on more samples.
_TERNARY_ITERATIONS = 8  # These narrow a fifth of an axis to a hundredth.


@dataclasses.dataclass(frozen=True)
class ParameterSearch:
    """The settings of one search.

    Attributes:
        name: One of `SEARCHES`.
        attempts: The number of points that it evaluates, or for a local search, starts from.
        samples: The number of samples of the defense for each point or gradient.
        steps: The number of steps of an ascent, in the parameters or in the L₂ ball.
    """

    name: str
    attempts: int
    samples: int
    steps: int

    @property
    def attacks_top5(self) -> bool:
        return self.name == "grid_top5"


class SearchObjective:
    """The value of parameter points for the attack on one image.

    The value is log Σ sigmoid(margin) over the samples, a smooth count of the successes. With no
    defense, it ranks every success above every failure. All points use the same samples.

    Args:
        space: The threat's parameters.
        class_count: The number of logits.
        label: The true class.
        target: The target class, or None.
        sample_count: The initial number of samples of the defense for each point.
        top_k: The margin is that of the `top_k`-th largest other logit.

    Attributes:
        total_samples: The number of samples evaluated so far.
    """

    def __init__(
        self,
        space: ParameterSpace,
        class_count: int,
        label: int,
        target: int | None,
        sample_count: int,
        top_k: int = 1,
    ) -> None:
        self.space = space
        self.total_samples = 0
        self._label = label
        self._target = target
        self._sample_count = sample_count
        self._top_k = top_k
        self._step = 0
        self._max_request_size = min(MAX_REQUEST_SIZE, max(_MAX_REQUEST_LOGITS // class_count, 1))

    def evaluate_points(self, points: np.ndarray) -> Job[np.ndarray]:
        """Returns the value of each of `points`, of shape (points, axes), after projection."""
        points = self.space.project_points(points)
        size = len(points) * self._sample_count
        margins = []
        for start in range(0, size, self._max_request_size):
            indices = np.arange(start, min(start + self._max_request_size, size))
            point_indices, sample_indices = np.divmod(indices, self._sample_count)
            logits = yield SampleRequest(
                RngStream.SEARCH,
                self._step,
                len(indices),
                points[point_indices],
                indices=sample_indices,
            )
            margins.append(self._compute_margins(logits))
        self.total_samples += size
        log_probabilities = special.log_expit(np.concatenate(margins))
        return special.logsumexp(log_probabilities.reshape(len(points), -1), 1)

    def select_best_point(self, points: np.ndarray, is_random: bool) -> Job[np.ndarray]:
        """Returns the best of `points`, with shape (axes,).

        If the defense `is_random`, the best quarter of the points is evaluated again on twice as
        many new samples, until one point remains.
        """
        points = np.unique(self.space.project_points(points), axis=0)
        while self._step == 0 or len(points) > 1:  # A job must make at least one request.
            self._step += 1
            order = np.argsort(-(yield from self.evaluate_points(points)), kind="stable")
            points = points[order[: ceil_div(len(points), _REDUCTION_FACTOR) if is_random else 1]]
            self._sample_count *= 2
        return points[0]

    def _compute_margins(self, logits: np.ndarray) -> np.ndarray:
        """Returns a margin for each row of `logits`, which is positive for a success."""
        has_nan = np.isnan(logits).any(1)
        logits = np.nan_to_num(logits).astype(float)
        label = self._label if self._target is None else self._target
        other_logits = np.delete(logits, label, axis=1)
        index = -min(self._top_k, other_logits.shape[1])
        margins = np.partition(other_logits, index)[:, index] - logits[:, label]
        # A sample with NaN logits predicts neither the true class nor the target.
        return np.where(has_nan, 1e30, margins) * (1 if self._target is None else -1)


def make_grid(space: ParameterSpace, point_count: int) -> np.ndarray:
    """Returns about `point_count` evenly spaced points, and every corner, as (points, axes)."""
    axis_count = len(space.axis_names)
    fractions = np.linspace(0, 1, max(round(point_count ** (1 / axis_count)), 2))
    return space.interpolate_bounds(np.array(list(itertools.product(fractions, repeat=axis_count))))


def run_random_plus(
    objective: SearchObjective, rng: np.random.RandomState, start_count: int
) -> Job[np.ndarray]:
    """Runs TSS's Random+, a coordinate ascent from `start_count` points near the bounds.

    Along each axis in turn, it takes steps of a tenth of the range while the objective increases,
    and then refines the point by ternary search.

    Returns:
        The best point from each start, with shape (`start_count`, axes).
    """
    space = objective.space
    points = space.interpolate_bounds(rng.beta(0.5, 0.5, (start_count, len(space.axis_names))))
    values = yield from objective.evaluate_points(points)
    all_indices = np.arange(start_count)

    def try_proposals(indices: np.ndarray, *proposals: np.ndarray) -> Job[np.ndarray]:
        """Returns the values of each proposal for `points[indices]`, and keeps improvements."""
        clipped = np.clip(proposals, space.low, space.high)
        proposal_values = yield from objective.evaluate_points(np.concatenate(clipped))
        proposal_values = proposal_values.reshape(len(proposals), -1)
        for new_points, new_values in zip(clipped, proposal_values, strict=True):
            is_better = new_values > values[indices]
            points[indices[is_better]] = new_points[is_better]
            values[indices[is_better]] = new_values[is_better]
        return proposal_values

    for step in np.diag((space.high - space.low) / 10):
        previous_points = points.copy()
        yield from try_proposals(all_indices, points + step, points - step)
        while (moved_indices := np.flatnonzero((points != previous_points).any(1))).size:
            next_points = points + np.sign(points - previous_points) * step
            previous_points = points.copy()
            yield from try_proposals(moved_indices, next_points[moved_indices])
        low = np.clip(points - step, space.low, space.high)
        high = np.clip(points + step, space.low, space.high)
        for _ in range(_TERNARY_ITERATIONS):
            first_third = (2 * low + high) / 3
            second_third = (low + 2 * high) / 3
            third_values = yield from try_proposals(all_indices, first_third, second_third)
            is_increasing = np.less(*third_values)[:, None]
            low = np.where(is_increasing, first_third, low)
            high = np.where(is_increasing, high, second_third)
    return points
