"""The path test: every sample is evidence for all the parameters near it."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from jaxrobust.certification.base import (
    SELECTION_REQUEST,
    CertificationMethod,
    ExecutorFactory,
    Request,
)
from jaxrobust.certification.betting import Wealth, compute_min_samples, format_budget_error
from jaxrobust.certification.clipping import make_error_with_clip_hint
from jaxrobust.certification.geometric import allocation, partition
from jaxrobust.certification.geometric.arc_length import Arc, ArcLengthBound, LengthBound
from jaxrobust.certification.geometric.custom_path import CustomArcLengthBound, CustomCurve
from jaxrobust.certification.geometric.problem import is_geometric, make_geometric_problem
from jaxrobust.certification.geometric.warps import Warp
from jaxrobust.certification.result import Certificate, MethodOutcome, SelectedClass
from jaxrobust.runtime.rng import RngStream
from jaxrobust.sampling.aggregation import count_class_votes
from jaxrobust.sampling.forward import ForwardExecutor
from jaxrobust.sampling.scheduler import (
    BatchJob,
    SampleRequest,
    request_from_all,
    run_batch_jobs,
)
from jaxrobust.threats.threat import Threat
from jaxrobust.validation import check_count

# Images whose rounding errors agree to this many σ use the same table of gains for allocation. The
# wealth always uses an image's exact error.
_ERROR_STEP = 0.004


class PathMethod(CertificationMethod):
    """Certifies a class along an image's path by betting against every cell of it."""

    _length_bound: LengthBound  # Set by `prepare`.

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.problem = make_geometric_problem(request)
        self._budget = None
        if request.max_draws is not None:
            self._budget = check_count("max_draws", request.max_draws)
        partition.check_cell_count(self.problem, cells_per_band=1)
        self._check_budget()
        self._get_gains = functools.lru_cache(maxsize=64)(self._tabulate_gains)

    @staticmethod
    def supports(threat: Threat) -> bool:
        return is_geometric(threat)

    def prepare(self, make_executor: ExecutorFactory, image_count: int | None) -> ForwardExecutor:
        problem = self.problem
        curve = problem.curve
        if isinstance(curve, CustomCurve):
            self._length_bound = CustomArcLengthBound(curve.path, problem.image_shape)
        else:
            assert isinstance(curve, Warp)
            self._length_bound = ArcLengthBound(curve, problem.image_shape, problem.smoothing.disc)
        return problem.build_executor(make_executor)

    def run(
        self, executor: ForwardExecutor, images: np.ndarray, ids: np.ndarray
    ) -> Iterator[tuple[int, Certificate]]:
        length_bound = self._length_bound

        def certify_batch(_: slice, batch: np.ndarray) -> BatchJob[Certificate]:
            # The devices measure the paths while the selection samples are queued.
            pending_arcs = length_bound.start_batch(batch)
            votes = yield from request_from_all(SELECTION_REQUEST, len(batch))
            classes = [
                SelectedClass.from_counts(count_class_votes(row, executor.class_count))
                for row in votes
            ]
            arcs = [wait_for_arcs() for wait_for_arcs in pending_arcs]
            errors = list(map(length_bound.bound_rounding_error, batch, arcs, strict=True))
            outcomes = yield from self.test_paths(arcs, errors, classes)
            return [
                Certificate.from_outcome(self.span, selected.label, outcome)
                for selected, outcome in zip(classes, outcomes, strict=True)
            ]

        return run_batch_jobs(executor, images, ids, certify_batch, length_bound.batch_size)

    def test_paths(
        self, arcs: list[list[Arc]], rounding_errors: list[float], classes: list[SelectedClass]
    ) -> BatchJob[MethodOutcome]:
        """Samples and bets until each image has all nulls rejected, or its allocation stops.

        Args:
            arcs: Each image's measured path.
            rounding_errors: For each image, a bound on the ℓ₂ error of a rendering.
            classes: The class to test for each image.
        """
        problem = self.problem
        image_cells = [partition.partition_arcs(problem, image_arcs) for image_arcs in arcs]
        section_sizes = [allocation.compute_section_size(len(x.is_valid)) for x in image_cells]
        cells = partition.concatenate_cells(image_cells, section_sizes)
        del image_cells  # The job stays suspended for many rounds.
        shifts = partition.bound_neighbor_shifts(problem, np.array(rounding_errors)[:, None])
        wealth = Wealth(section_sizes, shifts, problem.alpha)
        gains = [
            self._get_gains(round(error / problem.smoothing.pixel / _ERROR_STEP))
            for error in rounding_errors
        ]
        allocator = allocation.SampleAllocator(
            cells, section_sizes, wealth, gains, classes, self._budget
        )
        # An image is in every round until it stops, so `step` does not depend on its batch.
        for step, plan in enumerate(iter(allocator.plan_round, None)):
            requests = _make_requests(cells, plan, step)
            votes = yield requests
            is_success = np.concatenate([votes[i] == classes[i].label for i in requests])
            successes = np.add.reduceat(is_success, plan.counts.cumsum() - plan.counts, dtype=int)
            wealth.update(plan.cells, plan.guesses, plan.counts, successes)
            allocator.record_round(plan, successes)
        open_distance = np.where(cells.is_valid & ~wealth.is_rejected, cells.distance, np.inf)
        min_distances = np.minimum.reduceat(open_distance, np.cumsum(section_sizes) - section_sizes)
        columns = (
            min_distances.tolist(),
            allocator.sample_counts.tolist(),
            allocator.detect_low_votes(),
        )
        return [MethodOutcome(*fields) for fields in zip(*columns, strict=True)]

    def _check_budget(self) -> None:
        """Raises InputError if the budget does not cover one cell for each piece and band."""
        problem = self.problem
        piece_count = len(problem.curve.list_pieces(problem.image_shape))
        min_shift = partition.bound_neighbor_shifts(problem, 0).min()
        samples_per_cell = math.floor(compute_min_samples(min_shift, problem.alpha) + 1)
        min_samples = partition.count_bands(problem) * piece_count * samples_per_cell
        if min_samples > (self._budget or allocation.MAX_BUDGET):
            message = format_budget_error(min_samples, problem.alpha, "a constant image")
            raise make_error_with_clip_hint(message, problem.threat)

    def _tabulate_gains(self, error_steps: int) -> np.ndarray:
        error = error_steps * _ERROR_STEP * self.problem.smoothing.pixel
        return allocation.tabulate_gains(partition.bound_neighbor_shifts(self.problem, error))


def _make_requests(
    cells: partition.Cells, plan: allocation.RoundPlan, step: int
) -> dict[int, SampleRequest]:
    """Returns the request of each image in `plan`, with its samples in the order of their cells."""
    rows = cells.render_parameters.take(plan.cells.repeat(plan.counts), axis=0)
    requests = {}
    start = 0
    for image, size in plan.image_counts.items():
        requests[image] = SampleRequest(RngStream.CERTIFY, step, size, rows[start : start + size])
        start += size
    return requests
