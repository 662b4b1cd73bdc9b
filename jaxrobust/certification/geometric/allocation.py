"""Chooses the cells of the path test's next samples, their guessed success rates, and when to stop.

Nothing here affects validity, provided that it uses only earlier rounds. It determines the cost, on
the devices and on the host. To lower the host's, a batch of images is planned in one row of cells,
rates are estimated for *bins* of adjacent cells, and samples that lie close together are merged.

An image's plan does not depend on the rest of its batch, to the last bit: no window spans two
images, and every running sum that does is in integers.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxrobust.certification.betting import Caps, Wealth, compute_expected_gain
from jaxrobust.certification.geometric.partition import CELL_LENGTH, Cells
from jaxrobust.certification.result import SelectedClass
from jaxrobust.runtime.batching import ceil_div
from jaxrobust.sampling.scheduler import MAX_REQUEST_SIZE

# The default budget is a multiple of the minimum cost of the image's path, within limits.
_BUDGET_RATIO = 50
_MIN_BUDGET = 20_000
MAX_BUDGET = 2_000_000
_BUDGET_MARGIN = 1.5  # Cells are sampled, nearest first, while the budget covers them this often.
_FALLBACK_CELL_COUNT = round(2 / CELL_LENGTH)  # Sampled if none is covered that often.
_WILSON_Z_SCORE = 2.5  # Standard errors added to a cell's success rate before it is abandoned.
_MAX_COST_RATIO = 4.0  # A cell is expensive at this many times the cost at the identity.

_BIN_SIZE = 8  # In cells. The flags of one bin's cells fill a 64-bit integer.
_WINDOWS = (60, 15, 4)  # The half-widths, in bins, of the nested windows in which votes are pooled.
_OPEN_WINDOW = 3  # The half-width, in bins, over which the fraction of open cells is taken.
_PADDING = max(_WINDOWS) + 1
_PRIOR_COUNT = 20.0  # The weight, in samples, of a wider window's rate within a narrower one.
_MIN_FAILURE_RATE_FRACTION = 0.002  # Of the highest failure rate at which a null can be rejected.
_FIRST_ROUND_FRACTION = 0.15  # Of the minimum sample count.
_WEALTH_MARGIN = 0.15  # A round aims this far above log(1/α), since merged samples add unevenly.
_MAX_GROWTH = 3.0  # A round adds at most this many times the samples that a window has had.

# Of many open cells, every `stride`th is a candidate for samples and represents those between.
_MAX_STRIDE = 4
_MIN_CANDIDATE_COUNT = 128
_MERGE_WIDTH = 16  # In cells. Merging samples within this width changes their gain little.
_MIN_UNMERGED_COUNT = 3  # From this sample count, a cell's rate is low and its gain more local.
_FIXED_POINT_SCALE = 2**20

# Gains are tabulated at the failure rates exp(−i/_STEPS_PER_UNIT), down to exp(−_LOG_RANGE).
_STEPS_PER_UNIT = 64
_LOG_RANGE = 25
_KNOT_COUNT = 200  # The number of exact values that the tables interpolate.


class RoundPlan(NamedTuple):
    """One round of a batch.

    Attributes:
        cells: The indices of the cells to sample, in increasing order.
        guesses: The guessed success rate in each.
        counts: The number of samples in each.
        image_counts: The number of samples of each image that has not stopped, in order.
    """

    cells: np.ndarray
    guesses: np.ndarray
    counts: np.ndarray
    image_counts: dict[int, int]


class _BinEstimates(NamedTuple):
    """The statistics of each bin. All fields have the shape (bins,).

    Attributes:
        failure_rate: The guessed failure rate.
        counts: The samples in the narrowest window around the bin.
        failures: The failures among them.
        open_fraction: The fraction of the nearby cells that are open.
    """

    failure_rate: np.ndarray
    counts: np.ndarray
    failures: np.ndarray
    open_fraction: np.ndarray


def compute_section_size(cell_count: int) -> int:
    """Returns the size of the padded section, in a batch's row, for an image's `cell_count`."""
    alignment = math.lcm(_BIN_SIZE, _MERGE_WIDTH)
    return ceil_div(cell_count + _PADDING * _BIN_SIZE, alignment) * alignment


def tabulate_gains(shifts: np.ndarray) -> np.ndarray:
    """Returns a sample's expected gain in log wealth, by failure rate.

    Args:
        shifts: One image's `partition.bound_neighbor_shifts`.

    Returns:
        (2, failure rates): the gain of the sampled cell, and the total gain of its neighbours.
    """
    exponents = np.arange(0.5, _STEPS_PER_UNIT * _LOG_RANGE) / _STEPS_PER_UNIT
    knots = np.geomspace(math.log(2), exponents[-1], _KNOT_COUNT)  # Dense where gains vanish.
    gains = compute_expected_gain(-np.expm1(-knots)[:, None], Caps.from_shifts(shifts))
    cell_gain = np.interp(exponents, knots, gains.max(1))
    total_gain = np.interp(exponents, knots, gains.sum(1))
    return np.stack([np.maximum(cell_gain, 1e-100), np.maximum(total_gain - cell_gain, 0)])


def compute_upper_rate(counts: np.ndarray | int, successes: np.ndarray | int) -> np.ndarray:
    """Returns the upper end of Wilson's interval for `successes` among `counts` samples."""
    square = _WILSON_Z_SCORE**2
    std = np.sqrt(successes * (counts - successes) / np.maximum(counts, 1) + square / 4)
    return np.minimum((successes + square / 2 + _WILSON_Z_SCORE * std) / (counts + square), 1)


class SampleAllocator:
    """Plans the rounds of a batch of images, each from that image's votes alone.

    A cell is *open* until its null hypothesis is rejected.

    Args:
        cells: The cells of all images.
        section_sizes: Each image's `compute_section_size`.
        wealth: The wealth of `cells`, which the caller updates after each round.
        gains: Each image's `tabulate_gains`.
        classes: Each image's selected class.
        max_draws: The budget of one image, or None for a default that depends on its path.

    Attributes:
        sample_counts: (images,) the samples in the recorded rounds.
    """

    def __init__(
        self,
        cells: Cells,
        section_sizes: list[int],
        wealth: Wealth,
        gains: list[np.ndarray],
        classes: list[SelectedClass],
        max_draws: int | None,
    ) -> None:
        image_count = len(section_sizes)
        self._wealth = wealth
        self._is_valid = cells.is_valid
        self._distance = cells.distance
        self._edges = np.cumsum([0, *section_sizes])
        self._bin_edges = self._edges // _BIN_SIZE
        self._bin_counts = np.diff(self._bin_edges)
        self._running = [image for image, selected in enumerate(classes) if selected.has_votes]
        self._selection_failure_rates = 1 - np.array([x.success_rate for x in classes])
        self._round_count = 0
        self.sample_counts = np.zeros(image_count, int)
        # The samples, failures and open cells in each bin, with empty bins for the outer windows.
        self._padded = np.zeros((3, _PADDING + self._bin_edges[-1] + _PADDING), int)
        self._counts, self._failures, self._open_counts = self._padded[:, _PADDING:-_PADDING]

        table_size = gains[0].shape[1]
        self._cell_gains, self._neighbor_gains = np.concatenate(gains, axis=1)
        self._table_starts = (table_size * np.arange(image_count)).repeat(self._bin_counts)
        max_cell_gain, max_neighbor_gain = np.array([table[:, -1] for table in gains]).T
        min_density = wealth.log_threshold / (max_cell_gain + max_neighbor_gain)
        self._first_density = (_FIRST_ROUND_FRACTION * min_density).repeat(self._bin_counts)
        max_failure_rates = np.exp(wealth.caps.log_failure.max(1))
        self._max_failure_rate = max_failure_rates.repeat(self._bin_counts)
        self._min_failure_rate = np.maximum(
            _MIN_FAILURE_RATE_FRACTION * self._max_failure_rate, 1e-12
        )

        sections = np.split(cells.is_valid, self._edges[1:-1])
        cell_counts = np.array([np.count_nonzero(is_valid) for is_valid in sections])
        run_counts = np.array([np.count_nonzero(x[1:] > x[:-1]) for x in sections])
        min_costs = min_density * cell_counts + run_counts * wealth.log_threshold / max_cell_gain
        default_budgets = np.clip(_BUDGET_RATIO * min_costs, _MIN_BUDGET, MAX_BUDGET).astype(int)
        self._budgets = np.full(image_count, max_draws) if max_draws else default_budgets
        self._budgets_per_cell = self._budgets / cell_counts

    def record_round(self, plan: RoundPlan, successes: np.ndarray) -> None:
        """Adds a completed round, which had `successes[i]` in `plan.cells[i]`."""
        bins = plan.cells // _BIN_SIZE
        np.add.at(self._counts, bins, plan.counts)
        np.add.at(self._failures, bins, plan.counts - successes)
        self.sample_counts[list(plan.image_counts)] += list(plan.image_counts.values())
        self._round_count += 1

    def plan_round(self) -> RoundPlan | None:
        """Returns the next round, or None if every image has stopped. No image ever resumes."""
        is_open = self._count_open_cells()
        if not self._open_counts.any():
            return None
        budgets = self._budgets - self.sample_counts
        estimates = self._estimate_rates()
        gain = self._get_gain(estimates.failure_rate, estimates.open_fraction, self._table_starts)
        unit_costs = np.add.reduceat(self._open_counts / gain, self._bin_edges[:-1])
        costs = self._wealth.log_threshold * unit_costs

        candidates = {}
        strides = []
        edges = self._edges.tolist()
        has_work = ((costs > 0) & (budgets > 0)).tolist()
        is_budget_short = (_BUDGET_MARGIN * costs > budgets).tolist()
        for image in (x for x in self._running if has_work[x]):
            cells = is_open[edges[image] : edges[image + 1]].nonzero()[0] + edges[image]
            if is_budget_short[image]:
                cells = self._select_cells(image, cells, estimates, budgets[image])
            if len(cells):
                stride = min(len(cells) // _MIN_CANDIDATE_COUNT, _MAX_STRIDE) or 1
                candidates[image] = cells[self._round_count % stride :: stride]
                strides.append(stride)
        self._running = list(candidates)
        if not candidates:
            return None
        cells = np.concatenate(list(candidates.values()))
        lengths = np.array([len(x) for x in candidates.values()])
        density = self._compute_density(cells, estimates, gain) * np.repeat(strides, lengths)
        max_counts = np.minimum(budgets[self._running], MAX_REQUEST_SIZE)
        cumulative, totals = self._round_density(cells, density, lengths, max_counts)
        cells, counts = self._merge_samples(cells, cumulative, lengths)
        guesses = 1 - estimates.failure_rate[cells // _BIN_SIZE]
        image_counts = dict(zip(candidates, totals.tolist(), strict=True))
        return RoundPlan(cells, guesses, counts, image_counts)

    def detect_low_votes(self) -> list[bool]:
        """Returns, for each image, whether an open cell's success rate is too low to reject it."""
        self._count_open_cells()
        if not self._open_counts.any():
            return [False] * len(self._budgets)
        estimates = self._estimate_rates()
        is_low = (estimates.counts >= 30) & (estimates.failure_rate >= self._max_failure_rate)
        is_low &= self._open_counts > 0
        return np.logical_or.reduceat(is_low, self._bin_edges[:-1]).tolist()

    def _count_open_cells(self) -> np.ndarray:
        """Updates each bin's count of open cells, and returns which cells are open."""
        is_open = self._is_valid > self._wealth.is_rejected  # `a & ~b`, in one pass.
        self._open_counts[:] = np.bitwise_count(is_open.view(np.uint64))
        return is_open

    def _estimate_rates(self) -> _BinEstimates:
        """Returns each bin's statistics. Each window's rate is the prior of the next narrower."""
        totals = self._padded.cumsum(axis=1)
        image_failures = np.diff(totals[1, self._bin_edges + _PADDING - 1])
        prior_failures = _PRIOR_COUNT * self._selection_failure_rates
        image_rates = (image_failures + prior_failures) / (self.sample_counts + _PRIOR_COUNT)
        rate = image_rates.repeat(self._bin_counts)
        total_counts, total_failures, total_open_counts = totals.astype(float)
        for window in _WINDOWS:
            counts = _sum_windows(total_counts, window)
            failures = _sum_windows(total_failures, window)
            rate = (failures + _PRIOR_COUNT * rate) / (counts + _PRIOR_COUNT)
        rate = np.minimum(np.maximum(rate, self._min_failure_rate), 0.99)
        open_counts = np.maximum(_sum_windows(total_open_counts, _OPEN_WINDOW), 1.0)
        open_fraction = open_counts / _count_window_cells(_OPEN_WINDOW)
        return _BinEstimates(rate, counts, failures, open_fraction)

    def _get_gain(
        self,
        failure_rate: np.ndarray | float,
        open_fraction: np.ndarray | float,
        table_starts: np.ndarray,
    ) -> np.ndarray:
        """Returns a sample's expected gain for its cell and `open_fraction` of the neighbours."""
        exponent = np.log(np.maximum(failure_rate, math.exp(0.01 - _LOG_RANGE)))
        index = (exponent * -_STEPS_PER_UNIT).astype(int) + table_starts
        return self._cell_gains.take(index) + self._neighbor_gains.take(index) * open_fraction

    def _select_cells(
        self, image: int, cells: np.ndarray, estimates: _BinEstimates, budget: int
    ) -> np.ndarray:
        """Returns those of `image`'s open `cells`, nearest the identity, that `budget` covers."""
        section = slice(*self._bin_edges[image : image + 2])
        log_threshold = self._wealth.log_threshold
        failure_rate, counts, failures, open_fraction = (field[section] for field in estimates)
        table_start = self._table_starts[section.start]
        distance = self._distance[cells]
        order = distance.argsort(kind="stable")
        cells = cells[order]
        bins = cells // _BIN_SIZE - section.start
        deficit = log_threshold - self._wealth.log_values[cells]
        min_failure_rate = 1 - compute_upper_rate(counts, counts - failures)

        def count_affordable(rate: np.ndarray, count: int, max_cost: float) -> int:
            gain = self._get_gain(rate, open_fraction, table_start)[bins[:count]]
            return int((deficit[:count] / gain).cumsum().searchsorted(max_cost, "right"))

        count = count_affordable(min_failure_rate, len(cells), budget)
        if count < len(cells):
            # Only a radius can be proved. It ends at the first cell that would cost both more
            # than its fraction of the budget and far more than is typical for this image.
            typical_gain = self._get_gain(self._selection_failure_rates[image], 1.0, table_start)
            max_cost = max(
                self._budgets_per_cell[image], _MAX_COST_RATIO * log_threshold / float(typical_gain)
            )
            min_costs = log_threshold / self._get_gain(min_failure_rate, 1.0, table_start)
            is_expensive = (min_costs > max_cost)[bins[:count]] & (distance[order[:count]] > 0)
            count = int(is_expensive.nonzero()[0].min(initial=count))
        likely_rate = 0.7 * failure_rate + 0.3 * min_failure_rate
        covered_count = count_affordable(likely_rate, count, budget / _BUDGET_MARGIN)
        return np.sort(cells[: covered_count or min(count, _FALLBACK_CELL_COUNT)])

    def _compute_density(
        self, cells: np.ndarray, estimates: _BinEstimates, gain: np.ndarray
    ) -> np.ndarray:
        """Returns the samples per cell that would reject `cells`, or fewer if few votes exist."""
        bins = cells // _BIN_SIZE
        open_fraction = estimates.open_fraction.take(bins)
        deficit = self._wealth.log_threshold + _WEALTH_MARGIN - self._wealth.log_values.take(cells)
        past_density = estimates.counts.take(bins) / np.maximum(open_fraction, 0.1)
        max_density = past_density * (_MAX_GROWTH / _count_window_cells(_WINDOWS[-1]))
        max_density = np.maximum(max_density, self._first_density.take(bins))
        density = np.minimum(deficit / gain.take(bins), max_density)
        # A few isolated open cells need one full sample, however small their deficit.
        min_density = 1 / (_count_window_cells(_OPEN_WINDOW) * open_fraction)
        return np.minimum(np.maximum(density, min_density), MAX_REQUEST_SIZE)

    def _round_density(
        self, cells: np.ndarray, density: np.ndarray, lengths: np.ndarray, max_counts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rounds `density` to integer counts, distributed evenly over each image's cells.

        Args:
            cells: The candidate cells of all running images.
            density: The fractional number of samples in each.
            lengths: The number of `cells` of each running image.
            max_counts: The maximum number of samples of each running image.

        Returns:
            The running sample count within each image, and each image's total.
        """
        weights = (density * _FIXED_POINT_SCALE).astype(int)
        starts = lengths.cumsum() - lengths
        limits = max_counts * _FIXED_POINT_SCALE
        totals = np.add.reduceat(weights, starts)
        (over_limit,) = (totals > limits).nonzero()
        for index in over_limit:
            # The cells nearest to the identity have priority.
            section = slice(starts[index], starts[index] + lengths[index])
            order = starts[index] + self._distance[cells[section]].argsort(kind="stable")
            weights[order] = np.diff(np.minimum(weights[order].cumsum(), limits[index]), prepend=0)
            totals[index] = limits[index]
        image_counts = np.ceil(totals / _FIXED_POINT_SCALE).astype(int)
        weights[starts[1:]] -= totals[:-1]  # This restarts the running sum at each image.
        cumulative = weights.cumsum() * (image_counts / totals).repeat(lengths)
        return (cumulative + 0.5).astype(int), image_counts

    def _merge_samples(
        self, cells: np.ndarray, cumulative: np.ndarray, lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Moves close samples to their mean cell, and returns the sampled cells and their counts.

        A mean is never a padding cell, since runs of cells lie more than _MERGE_WIDTH apart.
        """
        starts = lengths.cumsum() - lengths
        counts = np.empty_like(cumulative)
        np.subtract(cumulative[1:], cumulative[:-1], out=counts[1:])
        counts[starts] = cumulative[starts]
        (sampled,) = (counts > 0).nonzero()
        cells = cells.take(sampled)
        counts = counts.take(sampled)
        # The groups' edges move between rounds, so that no cell is always far from the samples.
        groups = (cells + self._round_count * (_MERGE_WIDTH // 2)) // _MERGE_WIDTH
        starts_group = counts >= _MIN_UNMERGED_COUNT
        starts_group[0] = True
        starts_group[1:] |= groups[1:] != groups[:-1]
        (group_starts,) = starts_group.nonzero()
        merged_counts = np.add.reduceat(counts, group_starts)
        sums = np.add.reduceat(counts * cells, group_starts)
        return (sums + merged_counts // 2) // merged_counts, merged_counts


def _sum_windows(totals: np.ndarray, half_width: int) -> np.ndarray:
    """Returns the sum over the window around each bin, from the padded bins' running `totals`."""
    stop = len(totals) - _PADDING
    upper = totals[_PADDING + half_width : stop + half_width]
    return upper - totals[_PADDING - half_width - 1 : stop - half_width - 1]


def _count_window_cells(half_width: int) -> int:
    return (2 * half_width + 1) * _BIN_SIZE
