"""Reads run directories into measurements: one for each table row and each seed."""

import dataclasses
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from jaxrobust.attacks.diagnostics import list_failed_checks
from jaxrobust.errors import InputError
from jaxrobust.reporting.descriptions import (
    format_attack_threat,
    format_defense,
    format_denoiser,
    list_gradient_caveats,
)
from jaxrobust.reporting.outcomes import (
    Outcomes,
    compute_corruption_outcomes,
    iterate_ensemble_outcomes,
)
from jaxrobust.reporting.published import PublishedResult, TssLookup, find_published_result
from jaxrobust.runs.digests import hash_format_1_setting, hash_settings
from jaxrobust.runs.directory import SCORING_STAGES, read_record
from jaxrobust.runs.encoding import format_threat, get_defense_kind, is_parameter_search
from jaxrobust.runs.results import SETTING_FILE, RowSet, read_stage
from jaxrobust.runs.rows import AttackRow, AttackSetting, CertifyRow, CorruptionsRow, EvaluateRow
from jaxrobust.runs.schema import Json, Record

# For each table row that a set of stored rows gives: its display settings and its outcomes.
type _TableEntries = Iterator[tuple[Json, Outcomes]]


@dataclasses.dataclass(frozen=True, eq=False)
class Measurement:
    """The results of one model and one seed under one setting.

    Attributes:
        run_name: The run directory's path, relative to the common parent of all reported runs.
        stage: One of `SCORING_STAGES`. It determines the type of `rows`.
        directory: The directory that holds `rows`.
        record: The stage's record.
        rows: The stored rows, in order of id.
        replicate_key: The model's fingerprint and the seed, which may differ within an average.
        display_settings: The settings that a table shows, by column name.
        settings: The other settings that must be equal for two measurements to be averaged.
        outcomes: The outcome of each row, by metric.
        missing_row_count: The number of images that have no row yet.
        published: A paper's result for the same experiment.
        notes: Caveats, failed checks and sources.
    """

    run_name: str
    stage: str
    directory: Path
    record: Record
    rows: list[Any]
    replicate_key: tuple[str, int]
    display_settings: Json
    settings: Json
    outcomes: Outcomes
    missing_row_count: int
    published: PublishedResult
    notes: list[str]


def find_runs(roots: Sequence[Path]) -> dict[Path, str]:
    """Returns each run directory in or below `roots`, with a name that is unique among them.

    Raises:
        InputError: If one of `roots` contains no run.
    """
    workdirs: list[Path] = []
    for root in roots:
        if not (root_workdirs := list(_iterate_run_directories(root))):
            raise InputError(f"{root} holds no run.")
        workdirs += root_workdirs
    common_parent = os.path.commonpath([workdir.parent for workdir in workdirs])
    return {workdir: workdir.relative_to(common_parent).as_posix() for workdir in workdirs}


def read_run(
    workdir: Path,
    run_name: str,
    warnings: list[str],
    find_tss_experiment: TssLookup | None = None,
) -> Iterator[Measurement]:
    """Yields the measurements of one run directory.

    Args:
        workdir: The run directory.
        run_name: Its name in tables and warnings.
        warnings: Receives a sentence for each stage, setting or study run without results.
        find_tss_experiment: Supplies TSS's published results.
    """
    training_record = read_record(workdir, "train")
    reasons = list(_iterate_training_and_study_gaps(workdir, training_record))
    for stage in SCORING_STAGES:
        if not (record := read_record(workdir, stage)):
            continue
        # A record of release 0.1.0 has no "about".
        is_trained_here = training_record and not record["config"]["model"]["run"]
        training = training_record["settings"] if training_record and is_trained_here else None
        record["about"].setdefault("training", training)
        row_sets = [row_set for row_set in read_stage(workdir, stage, record) if row_set.rows]
        if not row_sets:
            reasons.append(f"{stage} has no rows yet")
        elif unstarted_count := _count_unstarted_settings(record, row_sets):
            reasons.append(f"{unstarted_count} setting(s) have no rows yet")
        for row_set in row_sets:
            yield from _make_measurements(run_name, stage, record, row_set, find_tss_experiment)
    warnings += [f"{run_name} is unfinished: {reason}." for reason in reasons]


def _iterate_run_directories(root: Path) -> Iterator[Path]:
    visited = set()
    for directory, subdirectories, files in os.walk(root, followlinks=True):
        if (real_path := os.path.realpath(directory)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        stages = {
            stage
            for stage in ("train", *SCORING_STAGES)
            if f"{stage}.json" in files and stage in subdirectories
        }
        subdirectories[:] = sorted(
            name for name in subdirectories if name not in stages and not name.startswith(".")
        )
        if stages or "study.json" in files:
            yield Path(directory)


def _iterate_training_and_study_gaps(
    workdir: Path, training_record: Record | None
) -> Iterator[str]:
    """Yields a clause if training is unfinished, and one if a study has runs without results."""
    if training_record:
        steps = [int(path.name) for path in workdir.glob("train/*") if path.name.isdecimal()]
        latest_step = max(steps, default=0)
        if latest_step < (step_count := training_record["settings"]["steps"]):
            yield f"training is at step {latest_step:,} of {step_count:,}"
    if study_record := read_record(workdir, "study"):
        factor_lists = study_record["config"]["study"].values()
        planned_count = math.prod(len(set(np.ravel(factors))) for factors in factor_lists)
        started_runs = {
            path.parent
            for stage in SCORING_STAGES
            for path in workdir.glob(f"study/*/{stage}.json")
        }
        if planned_count > len(started_runs):
            yield f"{planned_count - len(started_runs)} run(s) of its study have no results yet"


def _count_unstarted_settings(record: Record, row_sets: Sequence[RowSet]) -> int:
    """Returns the number of planned attack settings that are not among `row_sets`."""
    if not (planned := set(record["about"].get("planned", ()))):
        return 0
    if record["format"] == 1:
        paths = (row_set.directory / SETTING_FILE for row_set in row_sets)
        started = {hash_format_1_setting(json.loads(path.read_bytes())) for path in paths}
    else:
        started = {hash_settings(row_set.setting) for row_set in row_sets}
    return len(planned - started)


def _make_measurements(
    run_name: str,
    stage: str,
    record: Record,
    row_set: RowSet,
    find_tss_experiment: TssLookup | None,
) -> Iterator[Measurement]:
    rows = row_set.rows
    settings = record["settings"] | row_set.setting
    compared_settings = _select_compared_settings(stage, settings, record["about"]["training"])
    caveats = _list_caveats(stage, record, settings, rows)
    missing_row_count = _count_missing_rows(record, [row["id"] for row in rows])
    common_settings = {
        "defense": format_defense(settings) or "none",
        "dtype": settings.get("dtype"),
        "denoiser": format_denoiser(record),
    }
    for entry_settings, outcomes in _ENTRY_READERS[stage](settings, rows):
        display_settings = common_settings | entry_settings
        published = find_published_result(
            stage, record, settings | display_settings, rows, find_tss_experiment
        )
        shows_published = any(metric in published.percentages for metric in outcomes)
        yield Measurement(
            run_name=run_name,
            stage=stage,
            directory=row_set.directory,
            record=record,
            rows=rows,
            replicate_key=(settings["checkpoint"], settings["seed"]),
            display_settings=display_settings,
            settings=compared_settings,
            outcomes=outcomes,
            missing_row_count=missing_row_count,
            published=published,
            notes=[*caveats, published.source] if shows_published else caveats,
        )


def _select_compared_settings(stage: str, settings: Json, training: Json | None) -> Json:
    """Returns the settings that must be equal for two measurements to be averaged."""
    compared = {key: value for key, value in settings.items() if key not in ("seed", "checkpoint")}
    if stage == "evaluate":  # One k and ensemble size does not depend on which others were run.
        compared |= {"k": None, "samples": None}
        if get_defense_kind(compared) == "barrage":
            compared["barrage"] = compared["barrage"] | {"k": None}
    if training:  # Two models are replicates if only their training seeds differ.
        compared["train"] = {key: value for key, value in training.items() if key != "seed"}
    else:
        compared["checkpoint"] = settings["checkpoint"]
    return compared


def _list_caveats(stage: str, record: Record, settings: Json, rows: list[Any]) -> list[str]:
    caveats = []
    if record["about"].get("kind") == "attacked":
        caveats.append("These images were attacked.")
    caveats += record["about"].get("caveats", [])
    if stage == "attack":
        caveats += list_gradient_caveats(cast(AttackSetting, settings))
        caveats += [f"Check failed: {check}" for check in list_failed_checks(rows)]
    return caveats


def _count_missing_rows(record: Record, row_ids: list[int]) -> int:
    """Returns the number of images that the stage selected and that have no row.

    Easy images finish first. So rows beyond a limit that was lowered later count as a finished
    measurement only if they leave no gap or, for a stratified selection, reach the largest limit.
    """
    if stratified := record["about"].get("stratified"):
        selected_ids = stratified["ids"]
        if selected_ids is not None and np.isin(row_ids, selected_ids).all():
            return len(selected_ids) - len(row_ids)
        return stratified["max_limit"] - len(row_ids)
    selection = record["config"]["data"]
    image_count = record["settings"]["data"]["images"]
    requested_count = min(selection["limit"] or image_count, image_count)
    gap_count = (row_ids[-1] - selection["first"]) // selection["every"] + 1 - len(row_ids)
    return max(requested_count - len(row_ids), min(gap_count, image_count - len(row_ids)))


def _read_certify_entries(settings: Json, rows: list[CertifyRow]) -> _TableEntries:
    display_settings = {"threat": format_threat(settings["threat"]), "alpha": settings["alpha"]}
    yield display_settings, {"certified": [row["certified_correct"] for row in rows]}


def _read_evaluate_entries(settings: Json, rows: list[EvaluateRow]) -> _TableEntries:
    for k, sample_count, rule, outcomes in iterate_ensemble_outcomes(rows):
        yield {"k": k, "samples": sample_count, "rule": rule}, outcomes


def _read_attack_entries(setting: AttackSetting, rows: list[AttackRow]) -> _TableEntries:
    attacks = setting["attacks"]
    display_settings = {
        "threat": format_attack_threat(setting),
        "k": setting.get("k"),
        "gradient": setting.get("gradient"),
        "attacks": ", ".join(
            f"{name} {step_count}x{sample_count}"
            for name, (step_count, sample_count) in attacks.items()
        )
        + (", follow-ups" if "follow_ups" in setting else ""),
        "samples": setting["ensemble"]["samples"],
    }
    if setting["targeted"]:
        yield display_settings, {"target hit": [row["success"] for row in rows]}
        return
    outcomes = {"top-1": [row["top1"] for row in rows]}
    if not is_parameter_search(setting) or "grid_top5" in attacks:  # Otherwise none aims at top-5.
        outcomes["top-5"] = [row["top5"] for row in rows]
    yield display_settings, outcomes


def _read_corruptions_entries(settings: Json, rows: list[CorruptionsRow]) -> _TableEntries:
    for corruption, outcomes in compute_corruption_outcomes(rows).items():
        yield {"corruption": corruption, "severity": settings["severity"]}, {"top-1": outcomes}


_ENTRY_READERS: dict[str, Callable[[Any, list[Any]], _TableEntries]] = {
    "certify": _read_certify_entries,
    "evaluate": _read_evaluate_entries,
    "attack": _read_attack_entries,
    "corruptions": _read_corruptions_entries,
}
