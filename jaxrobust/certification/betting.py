"""A sequential test by betting, against hypotheses that cap a sample's success probability.

A hypothesis says that a sample succeeds with probability at most u = Φ(shift). A bet on a
probability q > u multiplies the wealth by q/u on a success and by (1−q)/(1−u) on a failure. If the
hypothesis is true that factor has mean at most 1, so by Ville's inequality the wealth ever reaches
1/α with probability at most α. Everything here is float64.

Validity depends on this module, and not on how the samples and the guesses q are chosen.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from jaxrobust.errors import InputError
from jaxrobust.validation import check_count

_DEFAULT_BUDGET = 100_000
_TILE_SIZE = 256  # The sampled cells whose bets are computed at once, so that they fit a cache.


class Caps(NamedTuple):
    """log u and log(1 − u), for each hypothesis's cap u = Φ(shift) on the success probability."""

    log_success: np.ndarray
    log_failure: np.ndarray

    @classmethod
    def from_shifts(cls, shifts: np.ndarray) -> Self:
        """Returns the caps for `shifts`, which are in standard deviations of the noise."""
        return cls(special.log_ndtr(shifts), special.log_ndtr(-shifts))


def compute_success_change(guess: np.ndarray | float, log_success_cap: np.ndarray) -> np.ndarray:
    """Returns the change in log wealth on a success: log(q/u), or 0 (no bet) where q ≤ u."""
    change = np.log(guess) - log_success_cap
    return np.maximum(change, 0.0, out=change)


def compute_failure_change(guess: np.ndarray | float, log_failure_cap: np.ndarray) -> np.ndarray:
    """Returns the change in log wealth on a failure: log((1 − q)/(1 − u)), or 0 where q ≤ u."""
    change = np.log1p(-guess) - log_failure_cap
    return np.minimum(change, 0.0, out=change)


def compute_expected_gain(guess: np.ndarray | float, caps: Caps) -> np.ndarray:
    """Returns the mean change in log wealth per sample, if `guess` is the success probability."""
    success = compute_success_change(guess, caps.log_success)
    return guess * success + (1 - guess) * compute_failure_change(guess, caps.log_failure)


def compute_min_samples(shift: float, alpha: float) -> float:
    """Returns the number of successes that raise the wealth against the cap Φ(`shift`) to 1/α."""
    return math.log(alpha) / min(float(special.log_ndtr(shift)), -1e-300)


def format_budget_error(min_samples: float, alpha: float, requirement: str) -> str:
    """Returns the message for a budget that is too small even if every sample succeeds.

    Args:
        min_samples: The minimum budget.
        alpha: The significance level.
        requirement: What needs that budget, such as "each anchor".
    """
    if min_samples < 2**31:
        need = f"needs max_draws of at least {int(min_samples):,}. Raise max_draws, use"
    else:
        need = "would need billions of samples. Use"
    return f"At alpha={alpha:g}, {requirement} {need} more noise or shrink the threat."


def check_budget(tolerance: float, alpha: float, max_draws: int | None) -> tuple[int, int]:
    """Returns the budget and the minimum sample count to prove a failure rate below `tolerance`.

    Raises:
        InputError: If `max_draws`, or its default, is below that minimum.
    """
    budget = check_count("max_draws", _DEFAULT_BUDGET if max_draws is None else max_draws)
    min_samples = math.floor(compute_min_samples(-float(special.ndtri(tolerance)), alpha) + 1)
    if min_samples > budget:
        raise InputError(format_budget_error(min_samples, alpha, "a unanimous vote"))
    return budget, min_samples


class Wealth:
    """One wealth for each cell in a row of cells. A sample bets for the cells near its own.

    Args:
        section_sizes: The row consists of a section of `section_sizes[k]` cells for each image k.
        shifts: (images, 2·n + 1), for n neighbours in each direction. For a sample in cell i of
            section k, `shifts[k, d]` bounds the shift to any attack in cell i + d − n. All of
            those cells must lie in the section.
        alpha: The significance level.

    Attributes:
        caps: The caps on the success probability that `shifts` gives.
        log_threshold: log(1/α).
        log_values: (cells,) logarithm of each wealth.
        is_rejected: (cells,) whether the wealth has reached 1/α at the end of a round, which
            rejects the cell's null hypothesis.
    """

    def __init__(self, section_sizes: Sequence[int], shifts: np.ndarray, alpha: float) -> None:
        self.caps = Caps.from_shifts(shifts)
        self.log_threshold = -math.log(alpha)
        self.log_values = np.zeros(sum(section_sizes))
        self.is_rejected = np.zeros(sum(section_sizes), bool)
        self._section_stops = np.cumsum(section_sizes)
        self._neighbor_offsets = np.arange(shifts.shape[1]) - shifts.shape[1] // 2

    def copy(self) -> Self:
        """Returns a wealth that can be updated independently, and that shares the constants."""
        duplicate = copy.copy(self)
        duplicate.log_values = self.log_values.copy()
        duplicate.is_rejected = self.is_rejected.copy()
        return duplicate

    def update(
        self, cells: np.ndarray, guesses: np.ndarray, counts: np.ndarray, successes: np.ndarray
    ) -> None:
        """Applies a complete round. All arguments have the shape (sampled cells,).

        `cells`, `guesses` and `counts` must have been chosen before any of the round's votes. A
        wealth adds its terms one at a time, in order, so no section changes a bit of another.

        Args:
            cells: The index of each sampled cell.
            guesses: The guessed success probability q there.
            counts: The number of samples there.
            successes: The number of them that voted for the selected class.
        """
        failures = counts - successes
        (failed,) = failures.nonzero()
        log_success, log_failure = self.caps
        self._add_changes(compute_success_change, log_success, cells, guesses, successes)
        self._add_changes(
            compute_failure_change, log_failure, cells[failed], guesses[failed], failures[failed]
        )
        self.is_rejected |= self.log_values >= self.log_threshold

    def _add_changes(
        self,
        compute_change: Callable[[np.ndarray, np.ndarray], np.ndarray],
        log_caps: np.ndarray,
        cells: np.ndarray,
        guesses: np.ndarray,
        counts: np.ndarray,
    ) -> None:
        """Applies `counts[i]` equal outcomes in `cells[i]` to the wealths around that cell."""
        sections = self._section_stops.searchsorted(cells, "right")
        weights = counts.astype(float)
        for start in range(0, len(cells), _TILE_SIZE):
            tile = slice(start, start + _TILE_SIZE)
            change = compute_change(guesses[tile, None], log_caps.take(sections[tile], axis=0))
            change *= weights[tile, None]
            neighbors = cells[tile, None] + self._neighbor_offsets
            np.add.at(self.log_values, neighbors.ravel(), change.ravel())
