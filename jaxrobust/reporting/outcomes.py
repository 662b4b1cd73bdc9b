"""Per-image outcomes of stored rows, which summaries and reports both average."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxrobust.runs.rows import CertifyRow, CorruptionsRow, EvaluateRow

# By metric, such as "top-1": for each row, the fraction of its predictions that count.
type Outcomes = dict[str, list[float]]

_RADIUS_TOLERANCE = 1e-12  # Relative. It covers the rounding of a radius that a caller computed.


class EnsembleOutcomes(NamedTuple):
    """The top-1 and top-5 outcomes of one barrage length `k`, ensemble size and rule."""

    k: int | None
    sample_count: int
    rule: str
    outcomes: Outcomes


def is_certified_up_to(rows: Sequence[CertifyRow], radii: ArrayLike) -> np.ndarray:
    """Returns whether each row's true label is certified at each radius, as (radii, rows)."""
    is_correct = np.array([row["label"] == row["true_label"] for row in rows])
    certified_radii = np.array([row["radius"] for row in rows])
    return is_correct & (certified_radii >= np.reshape(radii, (-1, 1)) * (1 - _RADIUS_TOLERANCE))


def iterate_ensemble_outcomes(rows: Sequence[EvaluateRow]) -> Iterator[EnsembleOutcomes]:
    """Yields the outcomes of each k, ensemble size and rule. Size 1 has only the rule "mean"."""
    first_row = rows[0]
    combinations = itertools.product(enumerate(first_row["k"]), enumerate(first_row["samples"]))
    for (k_index, k), (size_index, sample_count) in combinations:
        for rule in first_row["rank"] if sample_count > 1 else ["mean"]:
            ranks = [row["rank"][rule][k_index][size_index] or math.inf for row in rows]
            outcomes = {f"top-{top}": [float(rank <= top) for rank in ranks] for top in (1, 5)}
            yield EnsembleOutcomes(k, sample_count, rule, outcomes)


def compute_corruption_outcomes(rows: Sequence[CorruptionsRow]) -> Outcomes:
    """Returns the outcomes under each corruption, followed by their "mean"."""
    outcomes = {
        corruption: [float(row["label"][corruption] == row["true_label"]) for row in rows]
        for corruption in rows[0]["label"]
    }
    return outcomes | {"mean": [compute_correct_fraction(row) for row in rows]}


def compute_correct_fraction(row: CorruptionsRow) -> float:
    """Returns the fraction of the corruptions under which the prediction is correct."""
    labels = row["label"].values()
    return sum(label == row["true_label"] for label in labels) / len(labels)
