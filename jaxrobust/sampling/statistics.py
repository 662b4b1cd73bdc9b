"""Confidence bounds, for a number of samples or images that was fixed in advance."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import special


def compute_lower_bound(successes: ArrayLike, sample_count: ArrayLike, alpha: float) -> np.ndarray:
    """Returns the one-sided Clopper-Pearson lower bound on a success probability.

    Args:
        successes: The number of successes, of any shape.
        sample_count: The number of trials. It broadcasts against `successes`.
        alpha: The maximum probability that the bound exceeds the true value.
    """
    k = np.asarray(successes, float)
    n = np.asarray(sample_count, float)
    return np.where(k > 0, special.betaincinv(np.where(k > 0, k, 1), n - k + 1, alpha), 0.0)


def compute_accuracy_interval(correct_count: float, image_count: int) -> tuple[float, float]:
    """Returns the two-sided 95% interval for an accuracy over `image_count` images, in [0, 1].

    An image that was scored repeatedly adds its fraction of correct predictions to `correct_count`.
    A fraction varies no more than one prediction does, so the interval is then conservative.
    """
    counts = [correct_count, image_count - correct_count]
    min_accuracy, min_error_rate = compute_lower_bound(counts, image_count, 0.025)
    return float(min_accuracy), 1 - float(min_error_rate)


def compute_paired_interval(first: ArrayLike, second: ArrayLike) -> tuple[float, float]:
    """Returns Student's 95% interval for the mean of `first - second`, paired by image."""
    differences = np.asarray(first, float) - np.asarray(second, float)
    count = len(differences)
    mean = float(differences.mean())
    if count < 2:
        return -math.inf, math.inf
    half_width = special.stdtrit(count - 1, 0.975) * differences.std(ddof=1) / math.sqrt(count)
    return mean - half_width, mean + half_width


def format_accuracy(outcomes: ArrayLike) -> str:
    """Returns the mean of `outcomes`, one in [0, 1] for each image, and its 95% interval."""
    correct_count = float(np.asarray(outcomes).sum())
    image_count = np.size(outcomes)
    low, high = compute_accuracy_interval(correct_count, image_count)
    return f"{correct_count / image_count:.1%} ({low:.1%} to {high:.1%})"
