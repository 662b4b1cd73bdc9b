"""The procedure of the TSS paper: certify an ℓ₂ ball around each of many anchors."""

import dataclasses
import itertools
import math

import numpy as np
from scipy import special

from jaxrobust.certification.base import ExecutorFactory, PerImageMethod, Request
from jaxrobust.certification.betting import compute_min_samples, format_budget_error
from jaxrobust.certification.geometric.lipschitz import AnchorIntervals, bound_anchor_distances
from jaxrobust.certification.geometric.problem import is_geometric, make_geometric_problem
from jaxrobust.certification.geometric.warps import RenderParameters, Rotation, Warp
from jaxrobust.certification.result import MethodOutcome, SelectedClass
from jaxrobust.errors import InputError
from jaxrobust.runtime.rng import RngStream
from jaxrobust.sampling.forward import ForwardExecutor
from jaxrobust.sampling.scheduler import MAX_REQUEST_SIZE, Job, SampleRequest
from jaxrobust.sampling.statistics import compute_lower_bound
from jaxrobust.threats.threat import Threat
from jaxrobust.validation import check_count

_DEFAULT_BUDGET = 10_000
_MAX_ANCHORS_PER_ROUND = 16
_FIELD_LIMITS = {"count": (2, 10**6), "parts": (1, 10**5), "batch": (1, MAX_REQUEST_SIZE)}

# The paper's `Anchors` fields, by the maximum image height or width that they are used for. Its
# counts for scaling are per unit of the factor.
_ROTATION_DEFAULTS = {28: (2500, 1000, 400), 64: (10_000, 2000, 400), math.inf: (40_000, 500, 200)}
_SCALING_DEFAULTS = {28: (2500, 500, 400), 64: (1000, 1000, 400), math.inf: (4000, 1000, 400)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Anchors:
    """Settings for the paper's procedure, to pass as `method`.

    The defaults are the paper's for MNIST (up to 28 px), CIFAR-10 (up to 64 px) or ImageNet.

    Attributes:
        count: The paper's N: the anchors per 360°, or over the entire range of factors.
        parts: The paper's R: the subintervals into which the bound splits each interval.
        batch: The samples at an anchor between two tests of its votes.
    """

    count: int | None = None
    parts: int | None = None
    batch: int | None = None

    def resolve(self, warp: Warp, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns (count, parts, batch), with the defaults for `warp` and HWC images of `shape`."""
        table = _ROTATION_DEFAULTS if isinstance(warp, Rotation) else _SCALING_DEFAULTS
        defaults = list(next(row for max_size, row in table.items() if max(shape[:2]) <= max_size))
        if table is _SCALING_DEFAULTS:
            defaults[0] = max(2, round(defaults[0] * (warp.high - warp.low)))
        values = []
        for (name, limits), default in zip(_FIELD_LIMITS.items(), defaults, strict=True):
            value = getattr(self, name)
            is_default = value is None
            values.append(default if is_default else check_count(f"anchors.{name}", value, *limits))
        return tuple(values)


def make_anchor_intervals(warp: Warp, shape: tuple[int, ...], count: int) -> AnchorIntervals:
    """Returns intervals that cover `warp`, with the paper's anchors for `Anchors(count=count)`."""
    if isinstance(warp, Rotation):  # An anchor covers the interval that starts at it.
        steps = np.arange(math.floor(warp.low * count / 360), math.ceil(warp.high * count / 360))
        low = steps * 360 / count
        high = (steps + 1) * 360 / count
        return AnchorIntervals(low, high, mask_factor=np.ones(len(low)), anchor=low)
    # An anchor covers the interval below it and, where a jump comes next, the rest of its piece.
    grid = np.linspace(warp.low, warp.high, count)
    rows = []
    for piece in warp.list_pieces(shape):
        includes_high = piece.high == warp.high and piece.mask_factor == 1
        is_inside = (piece.low <= grid) & ((grid < piece.high) | includes_high)
        anchors = grid[is_inside].tolist() or [piece.high]
        edges = [piece.low, *anchors, piece.high]
        for ends, anchor in zip(itertools.pairwise(edges), anchors + anchors[-1:], strict=True):
            rows.append((*ends, piece.mask_factor, anchor))
    return AnchorIntervals(*np.array(rows).T)


class AnchorMethod(PerImageMethod):
    """Certifies a class at every anchor by progressive sampling.

    A false statement requires the nearest anchor with an insufficient vote rate to pass. That one
    is fixed before the samples, so each anchor may use all of α, which it divides evenly among the
    tests after its batches.
    """

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.problem = problem = make_geometric_problem(request)
        warp = problem.curve
        assert isinstance(warp, Warp)
        settings: Anchors = request.options or Anchors()
        count, self._subinterval_count, batch_size = settings.resolve(warp, problem.image_shape)
        max_draws = _DEFAULT_BUDGET if request.max_draws is None else request.max_draws
        budget = check_count("max_draws", max_draws)
        self._batch_size = min(batch_size, budget)
        self._batch_count = budget // self._batch_size
        (brightness,), self._brightness_half_width = problem.split_brightness(band_count=1)
        self._check_budget(batch_size)

        self._intervals = intervals = make_anchor_intervals(warp, problem.image_shape, count)
        self._warp = warp
        if isinstance(warp, Rotation):  # The outer anchors may lie outside the threat's range.
            self._warp = Rotation(intervals.low[0], intervals.high[-1])
        # Several intervals can have the same anchor.
        anchors, self._anchor_indices = np.unique(
            np.stack([intervals.anchor, intervals.mask_factor], 1), axis=0, return_inverse=True
        )
        columns = RenderParameters(anchors[:, 0], anchors[:, 1], np.full(len(anchors), brightness))
        self._render_parameters = np.column_stack(columns)
        self._distances = np.full(len(anchors), math.inf)  # From the identity.
        interval_distances = warp.compute_distance_to_identity(intervals.low, intervals.high)
        np.minimum.at(self._distances, self._anchor_indices, interval_distances)

    @staticmethod
    def supports(threat: Threat) -> bool:
        return is_geometric(threat) and not (threat.path or threat.clips_transformation)

    def prepare(self, make_executor: ExecutorFactory, image_count: int | None) -> ForwardExecutor:
        return self.problem.build_executor(make_executor)

    def test_class(self, image: np.ndarray, selected: SelectedClass) -> Job[MethodOutcome]:
        bounds = bound_anchor_distances(
            self._warp, image, self._intervals, self._subinterval_count, self.problem.smoothing.disc
        )
        return self.test_anchors(bounds, selected)

    def test_anchors(self, bounds: np.ndarray, selected: SelectedClass) -> Job[MethodOutcome]:
        """Tests the anchors in order of distance from the identity, up to the first that fails.

        Args:
            bounds: (intervals,) bounds on the ℓ₂ distance from an interval's images to its anchor.
            selected: The class to test.
        """
        radii = np.zeros(len(self._distances))
        np.maximum.at(radii, self._anchor_indices, bounds)
        required_rates = special.ndtr(self.problem.bound_shift(radii, self._brightness_half_width))
        batch_alpha = self.problem.alpha / self._batch_count
        max_samples = self._batch_count * self._batch_size
        sample_counts, successes = np.zeros((2, len(radii)), int)
        pending = np.argsort(self._distances, kind="stable")
        anchors_per_round = min(_MAX_ANCHORS_PER_ROUND, MAX_REQUEST_SIZE // self._batch_size)
        failed_distance = math.inf
        has_low_votes = False
        for step in itertools.count():
            active = pending[:anchors_per_round]
            # An anchor has failed once it would not pass even if all remaining samples succeeded.
            max_successes = (successes + max_samples - sample_counts)[active]
            best_rates = compute_lower_bound(max_successes, max_samples, batch_alpha)
            if len(failed := active[best_rates <= required_rates[active]]):
                index = failed[0]
                failed_distance = self._distances[index]
                required_successes = required_rates[index] * sample_counts[index]
                has_low_votes = bool(successes[index] < required_successes)
                pending = active = active[self._distances[active] < failed_distance]
            if not len(active):
                break
            rows = np.repeat(self._render_parameters[active], self._batch_size, axis=0)
            votes = yield SampleRequest(RngStream.CERTIFY, step, len(rows), rows)
            successes[active] += (votes == selected.label).reshape(len(active), -1).sum(1)
            sample_counts[active] += self._batch_size
            rates = compute_lower_bound(successes[active], sample_counts[active], batch_alpha)
            has_passed = rates > required_rates[active]
            pending = np.concatenate([active[~has_passed], pending[len(active) :]])
        return MethodOutcome(failed_distance, int(sample_counts.sum()), has_low_votes)

    def _check_budget(self, requested_batch_size: int) -> None:
        """Raises InputError if an anchor could not pass even at a distance bound of 0."""
        shift = float(self.problem.bound_shift(0, self._brightness_half_width))
        alpha = self.problem.alpha
        max_samples = self._batch_count * self._batch_size
        if max_samples > compute_min_samples(shift, alpha / self._batch_count):
            return
        min_samples = compute_min_samples(shift, alpha)
        for _ in range(20):  # More samples divide α among more batches, which needs more samples.
            batch_count = math.ceil(min(min_samples, 2**31) / requested_batch_size)
            min_samples = math.floor(compute_min_samples(shift, alpha / batch_count) + 1)
        if batch_count > 1:
            min_samples = batch_count * requested_batch_size
        raise InputError(format_budget_error(min_samples, alpha, "each anchor"))
