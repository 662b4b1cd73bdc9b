"""The result of `attack`, as arrays and as a table."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxrobust.attacks.diagnostics import (
    GRADIENT_FAILURE_KEY,
    GRADIENT_FAILURES,
    SKIPPED_KEY,
    ResultRow,
    list_common_attacks,
    list_failed_checks,
)
from jaxrobust.attacks.registry import BASELINES, NOISE
from jaxrobust.sampling.statistics import format_accuracy
from jaxrobust.tables import Table, format_terminal

_MIN_IMAGE_COUNT = 30  # For the checks to have useful power.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AttackResult:
    """The result of `attack`. Printing it gives the table of accuracies, and the checks.

    The properties have one entry for each image. Scores are fractions of the repeated predictions
    of `images`, on samples that neither the attacks nor the selection among them used.

    Attributes:
        images: Each image's strongest candidate, NHWC float32 within the threat. Only a threat
            with `clip=False` allows values outside [0, 1].
        top5_images: The same against top-5, which often comes from another attack.
        rows: A dict for each image, with the scores of every attack that ran on it, and a
            "gradient_failure" if the default attacks detected one.
    """

    images: np.ndarray
    top5_images: np.ndarray
    rows: list[ResultRow]

    @property
    def top1(self) -> np.ndarray:
        """The fraction that are correct. Without targets, its mean is the robust accuracy."""
        return self._get_column("top1")

    @property
    def top5(self) -> np.ndarray:
        """The fraction with the true class among the first five, for `top5_images`."""
        return self._get_column("top5")

    @property
    def success(self) -> np.ndarray:
        """The fraction that equal the target, or without one, that are incorrect."""
        return self._get_column("success")

    @property
    def chosen(self) -> np.ndarray:
        """The name of the attack or baseline that produced the image."""
        return self._get_column("chosen")

    @property
    def parameters(self) -> list[dict[str, Any]] | None:
        """For transformations, the parameters that produced the image, by name; else None."""
        return [row["parameters"] for row in self.rows] if "parameters" in self.rows[0] else None

    @property
    def targets(self) -> np.ndarray | None:
        """The target class, or None for an untargeted attack."""
        return None if self.rows[0]["target"] is None else self._get_column("target")

    @property
    def doubts(self) -> list[str]:
        """A message for each failed check."""
        return list_failed_checks(self.rows)

    def _get_column(self, key: str) -> np.ndarray:
        return np.array([row[key] for row in self.rows])

    def __repr__(self) -> str:
        return format_attack_table(self.rows)


def format_attack_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Returns the scores of each baseline, each attack and the selection, and then the checks.

    Args:
        rows: As in `AttackResult.rows`.
    """
    first_row = rows[0]
    columns = {"top1": "top-1"}
    # Among the parameter searches, only grid_top5 attacks top-5.
    if "parameters" not in first_row or "grid_top5" in first_row["scores"]:
        columns["top5"] = "top-5"
    if first_row["target"] is not None:
        columns["success"] = "target hit"
    names = [name for name in BASELINES if name in first_row["scores"]] + list_common_attacks(rows)
    entries = [(name, [row["scores"][name] for row in rows]) for name in names]
    entries.append(("best of all", list(rows)))
    cells = [
        [name, *(format_accuracy([score[key] for score in scores]) for key in columns)]
        for name, scores in entries
    ]
    header = [f"{len(rows):,} images, 95% intervals", *columns.values()]
    return format_terminal(Table(header, cells, notes=_list_notes(rows)))


def _describe_adaptations(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Describes the gradient failures, the skipped attacks, and those that have no table row."""
    failure_counts = collections.Counter(row.get(GRADIENT_FAILURE_KEY) for row in rows)
    notes = [
        f"The gradient was {description} for {failure_counts[failure]:,} of the images."
        for failure, description in GRADIENT_FAILURES.items()
        if failure_counts[failure]
    ]
    if skipped_names := rows[0].get(SKIPPED_KEY):
        notes.append(
            f"Skipped, since JAX cannot compute their gradient: {', '.join(skipped_names)}."
        )
    common_names = list_common_attacks(rows)
    for name in dict.fromkeys(x for row in rows for x in row["attacks"] if x not in common_names):
        successes = [row["scores"][name]["success"] for row in rows if name in row["attacks"]]
        notes.append(
            f"{name} also ran on {len(successes):,} of the images, and succeeded on "
            f"{round(sum(successes), 1):,g}."
        )
    return notes


def _list_notes(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    notes = _describe_adaptations(rows)
    if rows[0]["target"] is not None:
        notes.append("These attacks are targeted, so their top-1 is above the robust accuracy.")
    if abstained := np.mean([row["abstained"] for row in rows]):
        notes.append(f"{abstained:.1%} of the predictions abstain or are NaN, and count as errors.")
    failures = [f"Check failed: {message}" for message in list_failed_checks(rows)]
    if "parameters" in rows[0]:
        return notes + failures
    if NOISE not in rows[0]["scores"]:
        notes.append("The checks against noise and fewer steps were disabled.")
        return notes + (failures or ["No other check failed."])
    if len(rows) < _MIN_IMAGE_COUNT:
        notes.append(
            f"With fewer than {_MIN_IMAGE_COUNT} images, the checks can miss a weak attack."
        )
    return notes + (failures or ["No check failed."])
