"""Selects representative subsets of data that is ordered by class."""

import math

import numpy as np

_SIGNIFICANCE = 1e-6  # About the probability that shuffled labels count as ordered.
_Z_SCORE = 5


def is_ordered_by_class(labels: np.ndarray) -> bool:
    """Returns whether the (N,) `labels` are sorted, or fully or partially grouped by class."""
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if len(counts) < 2:
        return False
    run_starts = np.flatnonzero(np.diff(classes, prepend=-1))
    if len(run_starts) == len(counts):  # Each class is contiguous.
        steps = np.diff(classes[run_starts])
        return len(labels) > len(counts) or bool((steps > 0).all() or (steps < 0).all())
    # The remaining tests compare with a shuffle: the number of equal neighbours, and each run.
    expected_repeats = (counts * (counts - 1.0)).sum() / len(labels)
    if len(labels) - len(run_starts) > expected_repeats + _Z_SCORE * (expected_repeats**0.5 + 1):
        return True
    run_lengths = np.diff(run_starts, append=len(labels))
    log_probabilities = (run_lengths - 1) * np.log(counts / len(labels))[classes[run_starts]]
    return bool(log_probabilities.min() < math.log(_SIGNIFICANCE / len(labels)))


def compute_stratified_order(labels: np.ndarray) -> np.ndarray:
    """Returns a permutation whose every prefix has each class in proportion, up to rounding.

    It depends only on the (N,) `labels`, so a longer prefix extends a shorter one.
    """
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    random = np.random.RandomState(0)  # NumPy guarantees that this stream never changes.
    indices_by_class = np.lexsort((random.permutation(len(labels)), classes))
    ranks = np.arange(len(labels)) - np.repeat(counts.cumsum() - counts, counts)
    # Systematic sampling: with a uniform offset, every image is equally likely to be in a prefix.
    offsets = np.repeat(random.random_sample(len(counts)), counts)
    quantiles = (ranks + offsets) / np.repeat(counts, counts)
    return indices_by_class[np.argsort(quantiles, kind="stable")]


def select_stratified(labels: np.ndarray, count: int) -> np.ndarray:
    """Returns the ascending indices of `count` labels that have each class in proportion."""
    return np.sort(compute_stratified_order(labels)[:count])


def select_holdout(labels: np.ndarray, count: int) -> np.ndarray:
    """Returns indices like `select_stratified`'s, but exhausts a class only if it must."""
    order = compute_stratified_order(labels)
    is_last = np.zeros(len(labels), bool)
    is_last[len(labels) - 1 - np.unique(labels[order][::-1], return_index=True)[1]] = True
    return np.sort(order[np.argsort(is_last, kind="stable")][:count])
