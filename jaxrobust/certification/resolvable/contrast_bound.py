"""The Neyman-Pearson bound where contrast rescales the brightness noise.

In units of the noise, an attack (k, b) turns P₀ = N(0, I₂) into P₁ = N((z, β), diag(1, e⁻²ᵏ)).
Here β = b/σ_b, and z joins k/σ_k with every other Gaussian shift. Each function bounds from below
the P₀-mass of any set that has half of P₁'s, for all k in a range and all |b| up to a limit.
docs/certificates.md has the proofs.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

_BIN_EDGES = np.linspace(-7, 7, 281)  # Of the brightness noise, in P₁'s standard deviations.
# 2φ(1), rounded up: the rate at which a Gaussian moves in total variation as ln σ changes.
_TOTAL_VARIATION_RATE = 0.484
_REFINEMENT_COUNT = 8
_REFINED_CELL_COUNT = 3  # The number of lowest-bound cells that each refinement splits.
_SPLIT_FACTOR = 4
_BISECTION_STEP_COUNT = 20


class ContrastAttacks(NamedTuple):
    """The attacks to cover.

    Attributes:
        min_log_factor: The minimum k, at most 0.
        max_log_factor: The maximum k, at least 0.
        brightness_shift: The maximum |β|.
        shift_per_contrast: 1/σ_k, or 0 if the caller accounts for the shift of k.
        other_shift: The ℓ₂ norm of the other Gaussian shifts, in standard deviations.
    """

    min_log_factor: float
    max_log_factor: float
    brightness_shift: float
    shift_per_contrast: float
    other_shift: float


def compute_two_step_bound(attacks: ContrastAttacks) -> float:
    """Returns TSS's closed-form bound, which changes the mean and the variance in turn."""
    masses = []
    # For either sign of k, both steps lower the bound as |k| grows.
    for k in (attacks.min_log_factor, attacks.max_log_factor):
        shift = math.hypot(
            attacks.other_shift,
            k * attacks.shift_per_contrast,
            attacks.brightness_shift * max(1, math.exp(k)),
        )
        mass = special.ndtr(-shift)
        if k >= 0:
            masses.append(special.erf(math.exp(-k) * special.erfinv(mass)))
        else:
            masses.append(special.erfc(math.exp(-k) * special.erfcinv(mass)))
    return float(min(masses))


def compute_joint_bound(attacks: ContrastAttacks) -> float:
    """Returns the minimum bound over cells of the range of k, refining those with the lowest."""
    cells = np.empty((0, 2))
    masses = np.empty(0)
    cells_to_split = np.array([[attacks.min_log_factor, 0], [0, attacks.max_log_factor]])
    for _ in range(_REFINEMENT_COUNT):
        edges = np.linspace(cells_to_split[:, 0], cells_to_split[:, 1], _SPLIT_FACTOR + 1)
        new_cells = np.stack([edges[:-1].ravel(), edges[1:].ravel()], axis=1)
        cells = np.concatenate([cells, new_cells])
        masses = np.append(masses, _bound_cells(attacks, new_cells))
        order = np.argsort(masses)
        min_mass = masses[order[0]]
        cells_to_split = cells[order[:_REFINED_CELL_COUNT]]
        cells = cells[order[_REFINED_CELL_COUNT:]]
        masses = masses[order[_REFINED_CELL_COUNT:]]
    return max(float(min_mass) * (1 - 1e-9) - 1e-13, 0.0)


def _bound_cells(attacks: ContrastAttacks, cells: np.ndarray) -> np.ndarray:
    """Returns the bound for each (minimum k, maximum k) row of `cells`.

    For any λ, P₀(S) ≥ λ·P₁(S) − E₁[(λ − w)₊], with w = P₀/P₁. Bisection finds the best λ.
    """
    low = cells[:, :1]
    high = cells[:, 1:]
    contrast_shift = attacks.shift_per_contrast * np.maximum(-low, high)
    shift = np.hypot(attacks.other_shift, contrast_shift).clip(1e-6)
    target_mass = 0.5 - _TOTAL_VARIATION_RATE * (high - low) / 2
    weights, log_ratios = _discretise_noise(attacks.brightness_shift, np.exp(-(low + high) / 2))
    lower = np.full_like(low, -60)
    upper = np.ones_like(low)
    for _ in range(_BISECTION_STEP_COUNT):
        log_lambda = (lower + upper) / 2
        gap = (log_lambda - log_ratios) / shift
        attacked_mass = (weights * special.ndtr(gap + shift / 2)).sum(1, keepdims=True)
        lower = np.where(attacked_mass < target_mass, log_lambda, lower)
        upper = np.where(attacked_mass < target_mass, upper, log_lambda)
    clean_masses = weights * np.exp(log_ratios) * special.ndtr(gap - shift / 2)
    clean_mass = clean_masses.sum(1, keepdims=True)
    tail_mass = 2 * special.ndtr(_BIN_EDGES[0])  # Counted as if its P₀-mass were 0.
    return (clean_mass + np.exp(log_lambda) * (target_mass - attacked_mass - tail_mass)).ravel()


def _discretise_noise(mean: float, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the P₁-masses and ln w of points that replace the brightness noise conservatively.

    Each bin's mass moves to its minimum and maximum w, keeping the mean of w. As (λ − w)₊ is
    convex, its expectation can only grow.

    Args:
        mean: β.
        scale: (cells, 1) standard deviations of P₁.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        vertex = np.nan_to_num(scale * mean / (1 - scale**2))
    starts = _BIN_EDGES[:-1]
    stops = _BIN_EDGES[1:]
    # ln w is quadratic, so its extrema on a bin are at the ends or at the vertex.
    candidates = np.broadcast_arrays(starts, stops, vertex.clip(starts, stops))
    log_ratios = [np.log(scale) + (t**2 - (mean + scale * t) ** 2) / 2 for t in candidates]
    min_log_ratio = np.min(log_ratios, 0)
    max_log_ratio = np.max(log_ratios, 0)
    attacked = np.diff(special.ndtr(_BIN_EDGES))
    clean = np.diff(special.ndtr(mean + scale * _BIN_EDGES))
    ratio_range = np.maximum(np.exp(max_log_ratio) - np.exp(min_log_ratio), 1e-300)
    mass_at_max = np.clip((clean - attacked * np.exp(min_log_ratio)) / ratio_range, 0, attacked)
    masses = np.hstack([attacked - mass_at_max, mass_at_max])
    return masses, np.hstack([min_log_ratio, max_log_ratio])
