"""Checks for masked gradients and unconverged attacks (Athalye et al., ICML 2018)."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrobust.attacks.base import Info
from jaxrobust.attacks.registry import HALF_LENGTH, NOISE, ONE_STEP
from jaxrobust.sampling.statistics import compute_paired_interval

# Runs store both as JSON, so their keys are fixed.
type ResultRow = dict[str, Any]  # The result for one image: an element of `AttackResult.rows`.
type AttackRecord = dict[str, Any]  # One attack's cost and diagnostics, in a row's "attacks".
type _Rows = Sequence[Mapping[str, Any]]

# Keys that only some rows and records have.
GRADIENT_FAILURE_KEY = "gradient_failure"  # In a row: a key of GRADIENT_FAILURES.
SKIPPED_KEY = "skipped"  # In a row: the default attacks whose gradient JAX cannot compute.
FOLLOW_UP_KEY = "follow_up"  # In a record: True if the attack ran because the others had failed.

GRADIENT_FAILURES = {
    "missing": "not defined in reverse mode",
    "zero": "zero",
    "not_finite": "not finite",
    "misleading": "inconsistent with finite differences",
}

_MAX_UNUSABLE_GRADIENT_FRACTION = 0.5
_MAX_ZERO_GRADIENT_FRACTION = 0.1
_MAX_FINAL_GAIN_FRACTION = (
    0.02  # Of the total increase of the loss, in the last tenth of the steps.
)


def summarize_trace(trace: Info) -> list[AttackRecord]:
    """Returns each image's diagnostics from `trace`, whose arrays have the shape (images, steps).

    "loss" holds the loss at the first step, and its means over each of the last two tenths of the
    steps. "zero" and "not_finite" are the fractions of gradients that were zero or not finite.
    """
    loss, is_zero, nonfinite_fraction = (np.asarray(x, float) for x in trace)
    window = max(loss.shape[1] // 10, 1)
    loss = np.pad(np.nan_to_num(loss, posinf=1e30, neginf=-1e30), [(0, 0), (1, 0)], "edge")
    loss_windows = loss[:, :1], loss[:, -2 * window : -window], loss[:, -window:]
    means = np.transpose([x.mean(1) for x in (*loss_windows, is_zero, nonfinite_fraction)])
    return [{"loss": row[:3], "zero": row[3], "not_finite": row[4]} for row in means.tolist()]


def has_unusable_gradients(record: AttackRecord) -> bool:
    """Returns whether over half of one attack's gradients on one image were zero or not finite."""
    return record["zero"] + record["not_finite"] > _MAX_UNUSABLE_GRADIENT_FRACTION


def get_gradient_failure(record: AttackRecord | None) -> str | None:
    """Returns the key in `GRADIENT_FAILURES` that `record` shows. None is a skipped attack."""
    if record is None:
        return "missing"
    if not has_unusable_gradients(record):
        return None
    return "not_finite" if record["not_finite"] >= record["zero"] else "zero"


def list_failed_checks(rows: _Rows) -> list[str]:
    """Returns a message for each indication that the result `rows` overstate robustness."""
    if "parameters" in rows[0]:  # Only the L₂ ascent of a parameter search records gradients.
        return list(_check_gradients(rows))
    return [
        *_check_gradients(rows),
        *_check_baselines(rows),
        *_check_convergence(rows),
        *_check_half_length(rows),
    ]


def list_common_attacks(rows: _Rows) -> list[str]:
    """Returns the names of the attacks that ran on every image of `rows`, but no follow-up."""
    return [
        name
        for name in rows[0]["attacks"]
        if all(name in row["attacks"] and FOLLOW_UP_KEY not in row["attacks"][name] for row in rows)
    ]


def _check_gradients(rows: _Rows) -> Iterator[str]:
    for key, description, max_fraction in (
        ("zero", "zero at many steps", _MAX_ZERO_GRADIENT_FRACTION),
        ("not_finite", "not finite", 0),
    ):
        image_counts = {
            name: sum(row["attacks"][name].get(key, 0) > max_fraction for row in rows)
            for name in list_common_attacks(rows)
        }
        if affected := [f"{count} in {name}" for name, count in image_counts.items() if count]:
            yield (
                f"Gradients were {description} for some of the {len(rows)} images "
                f"({', '.join(affected)}). Replace the gradient of the responsible operation with "
                "bpda or straight_through, and compare with the attack spsa."
            )


def _check_baselines(rows: _Rows) -> Iterator[str]:
    """Compares each baseline with the best attack, over the same images."""
    successes = {name: _get_successes(rows, name) for name in list_common_attacks(rows)}
    if not successes:
        return
    best_name = max(successes, key=lambda name: sum(successes[name]))
    for baseline, description in ((ONE_STEP, "One step"), (NOISE, "Random noise")):
        if baseline not in rows[0]["scores"]:
            continue
        baseline_successes = _get_successes(rows, baseline)
        if compute_paired_interval(baseline_successes, successes[best_name])[0] > 0:
            yield (
                f"{description} succeeds more often ({np.mean(baseline_successes):.1%}) than the "
                f"best attack, {best_name} ({np.mean(successes[best_name]):.1%}), so the gradients "
                "are unreliable. Try more eot_samples, another gradient mode, or the attack spsa."
            )


def _check_convergence(rows: _Rows) -> Iterator[str]:
    """Checks the loss on the images that remain correct, since only they can gain from steps."""
    robust_rows = [row for row in rows if row["success"] < 1]
    if not robust_rows:
        return
    for name in list_common_attacks(rows):
        losses = [row["attacks"][name]["loss"] for row in robust_rows]
        first, penultimate, last = np.transpose(losses)
        if compute_paired_interval(last, first)[1] < 0:
            yield (
                f"The loss of {name} fell, so its gradients are unreliable. Try the attack spsa."
            )
        elif compute_paired_interval(last, penultimate)[0] > 0 and (
            np.mean(last - penultimate) > _MAX_FINAL_GAIN_FRACTION * np.mean(last - first)
        ):
            yield (
                f"The loss of {name} was still rising at the last step, on the {len(robust_rows)} "
                "images with a success rate below 1. Try more steps."
            )


def _check_half_length(rows: _Rows) -> Iterator[str]:
    """Compares with a run of half the steps, since decaying steps always flatten the loss."""
    if HALF_LENGTH not in rows[0]["scores"]:
        return
    name = next(name for name, record in rows[0]["attacks"].items() if record["steps"] > 1)
    full_successes = _get_successes(rows, name)
    half_successes = _get_successes(rows, HALF_LENGTH)
    if compute_paired_interval(full_successes, half_successes)[0] > 0:
        difference = np.mean(full_successes) - np.mean(half_successes)
        yield (
            f"{name} succeeds {100 * difference:.1f} points more often than with half its steps, "
            "so it has not converged. Try more steps."
        )


def _get_successes(rows: _Rows, candidate_name: str) -> list[float]:
    return [row["scores"][candidate_name]["success"] for row in rows]
