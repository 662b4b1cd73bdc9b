"""The text that each command prints when it has finished."""

import collections
import itertools
import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrobust.attacks.result import format_attack_table
from jaxrobust.certification import Status
from jaxrobust.certification.result import Span, get_primary_component
from jaxrobust.defenses import Smoothing
from jaxrobust.reporting.descriptions import (
    format_attack_threat,
    format_defense,
    list_gradient_caveats,
)
from jaxrobust.reporting.outcomes import (
    compute_corruption_outcomes,
    is_certified_up_to,
    iterate_ensemble_outcomes,
)
from jaxrobust.runs.digests import strip_image_revision
from jaxrobust.runs.directory import (
    PathLike,
    list_differences,
    read_record,
    require_record,
    resolve_workdir,
)
from jaxrobust.runs.encoding import get_defense_kind, is_parameter_search
from jaxrobust.runs.results import load_results
from jaxrobust.runs.rows import (
    AttackRow,
    AttackSetting,
    CertifyRow,
    CorruptionsRow,
    EvaluateRow,
    SurrogateErrors,
)
from jaxrobust.runs.schema import Record
from jaxrobust.sampling.statistics import compute_accuracy_interval, format_accuracy
from jaxrobust.tables import Table, format_terminal
from jaxrobust.threats.threat import Threat

# The multiples of the threat's radius at which certified accuracy is also shown.
_SMALLER_RADIUS_FACTORS = (0.75, 0.5, 0.25)
_LARGER_RADIUS_FACTORS = (2, 1.5)  # Only stored votes certify beyond the threat's range.


def summarize_certification(
    rows: Sequence[CertifyRow], threat: Threat, smoothing: Smoothing | None, alpha: float
) -> str:
    """Returns the certified accuracy for the full threat and at other radii, and the statuses.

    Args:
        rows: The rows of `certify`.
        threat: The certified threat.
        smoothing: The smoothing, or None if the unsmoothed model was certified by enumeration.
        alpha: The probability that one certificate is incorrect.
    """
    is_certified = [row["certified_correct"] for row in rows]
    table_rows = [["Certified accuracy", _format_accuracy_with_count(is_certified)]]
    factors: tuple[float, ...] = _SMALLER_RADIUS_FACTORS
    if rows[0].get("votes"):
        factors = _LARGER_RADIUS_FACTORS + factors
    threat_radius = Span.from_threat(threat).radius
    for radius in [factor * threat_radius for factor in factors if threat_radius]:
        accuracy = _format_accuracy_with_count(is_certified_up_to(rows, radius)[0].tolist())
        table_rows.append([f"  up to {_format_radius(threat, radius)}", accuracy])
    mean_passes = sum(row["forward_passes"] for row in rows) / len(rows)
    table_rows.append(["Forward passes", f"{mean_passes:,.0f} per image"])

    notes = []
    if incorrect_count := sum(row["certified"] and not row["certified_correct"] for row in rows):
        notes.append(f"{incorrect_count} certified with an incorrect label.")
    for status, count in collections.Counter(row["status"] for row in rows).most_common():
        if status != Status.CERTIFIED:
            notes.append(f"{status}, for {count:,} of them. {Status(status).message}")
    classifier = f"{smoothing}, alpha={alpha:g}" if smoothing else "the model itself"
    return format_terminal(Table([], table_rows, f"{threat} against {classifier}", notes))


def summarize_evaluation(rows: Sequence[EvaluateRow], workdir: PathLike) -> str:
    """Returns the top-1 and top-5 accuracy for each k, ensemble size and rule.

    Args:
        rows: The rows of `evaluate`.
        workdir: The run directory, whose record states the defense and the kind of images.
    """
    record = require_record(resolve_workdir(workdir), "evaluate")
    table_rows = [
        ["-" if k is None else k, sample_count, rule, *map(format_accuracy, outcomes.values())]
        for k, sample_count, rule, outcomes in iterate_ensemble_outcomes(rows)
        # With k = 0 all samples are identical, so one row suffices.
        if k != 0 or (sample_count, rule) == (rows[0]["samples"][0], "mean")
    ]
    image_kind = "adversarial" if record["about"].get("kind") == "attacked" else "clean"
    defense = format_defense(record["settings"]) or "none"
    title = f"Accuracy on {len(rows):,} {image_kind} images (95% intervals). Defense: {defense}"
    header = ["k", "samples", "rule", "top-1", "top-5"]
    return format_terminal(Table(header, table_rows, title, right_aligned=["k", "samples"]))


def summarize_corruptions(rows: Sequence[CorruptionsRow], severity: int) -> str:
    """Returns the accuracy under each corruption at `severity`, and the mean over corruptions."""
    table_rows = [
        [corruption, format_accuracy(outcomes)]
        for corruption, outcomes in compute_corruption_outcomes(rows).items()
    ]
    labels = [label for row in rows for label in row["label"].values()]
    notes = []
    if abstained_fraction := labels.count(None) / len(labels):
        notes.append(
            f"{abstained_fraction:.1%} of the predictions abstain or are NaN, and count as "
            "incorrect."
        )
    title = f"Accuracy on {len(rows):,} images at severity {severity}"
    return format_terminal(Table([], table_rows, title, notes))


def summarize_study(results: Sequence[tuple[Threat, Smoothing, Sequence[CertifyRow]]]) -> str:
    """Returns the certified accuracy of each run, given its threat, smoothing and rows."""
    table_rows = [
        [
            format_accuracy([row["certified_correct"] for row in rows]),
            f"{threat} against {smoothing}",
        ]
        for threat, smoothing, rows in results
    ]
    *_, last_rows = results[-1]
    title = f"Certified accuracy on {len(last_rows):,} images (95% intervals)"
    return format_terminal(Table([], table_rows, title))


def summarize_attacks(rows: Sequence[AttackRow], workdir: PathLike) -> str:
    """Returns, for each setting, its description, its table of accuracies and its failed checks.

    Args:
        rows: The rows of `attack`, ordered by setting.
        workdir: The run directory. Certificates in it for the same threat are shown as well.
    """
    certify_record = read_record(resolve_workdir(workdir), "certify")
    attack_record = read_record(resolve_workdir(workdir), "attack")
    certificates = {}
    if certify_record and attack_record:
        certificates = {
            row["id"]: row
            for row in load_results(workdir, "certify")
            if _is_same_image(certify_record, attack_record, row["id"])
        }
    sections = []
    for directory, row_iterator in itertools.groupby(rows, operator.itemgetter("folder")):
        setting_rows: list[Any] = list(row_iterator)
        setting = setting_rows[0]["setting"]
        lines = [*_describe_attack_setting(setting), format_attack_table(setting_rows)]
        lines += list_gradient_caveats(setting)
        if (
            certify_record
            and attack_record
            and _is_comparable(setting, attack_record, certify_record)
        ):
            lines += _compare_with_certificates(setting_rows, certificates)
        lines.append(f"Images: {Path(workdir) / directory}")
        sections.append("\n".join(lines))
    return "\n\n".join(sections)


def summarize_surrogates(errors: Mapping[str, SurrogateErrors]) -> str:
    """Returns the held-out error of each surrogate and of the identity, by transform name."""
    image_count = next(iter(errors.values()))["images"]
    table_rows = [
        [name, f"{255 * error['surrogate']:.2f}", f"{255 * error['identity']:.2f}"]
        for name, error in errors.items()
    ]
    title = f"Root mean square error on {image_count:,} held-out images, in grey levels of 255"
    header = ["", "surrogate", "identity"]
    return format_terminal(Table(header, table_rows, title, right_aligned=header[1:]))


def _format_accuracy_with_count(outcomes: Sequence[bool]) -> str:
    correct_count = sum(outcomes)
    low, high = compute_accuracy_interval(correct_count, len(outcomes))
    return (
        f"{correct_count / len(outcomes):.1%} "
        f"({correct_count} of {len(outcomes)}; 95% interval {low:.1%} to {high:.1%})"
    )


def _format_radius(threat: Threat, radius: float) -> str:
    component = get_primary_component(threat)
    if component == "rotation":
        return f"{radius:.4g} degrees"
    if component == "scaling":
        return f"{100 * radius:.4g}%"
    return f"{threat.path.name if threat.path else component} {radius:.4g}"


def _describe_attack_setting(setting: AttackSetting) -> list[str]:
    defense = format_defense(setting) or "no defense"
    if get_defense_kind(setting) == "barrage":
        if not setting["alone"]:
            defense = f"a barrage of {setting['k']}"
        defense += f", in the gradient mode {setting['gradient']}"
    attacks = ", ".join(
        f"{name} {step_count} x {sample_count}"
        for name, (step_count, sample_count) in setting["attacks"].items()
    )
    if setting["restarts"] > 1:
        attacks += f"; {setting['restarts']} restarts"
    ensemble = setting["ensemble"]
    prediction = "one sample"
    if ensemble["samples"] > 1:
        prediction = f"the {ensemble['rule']} of {ensemble['samples']} samples"
    if max_samples := ensemble.get("max_samples"):
        prediction += f" (up to {max_samples} if the vote is close)"
    repeats = f"{setting['repeats']} times" if setting["repeats"] > 1 else "once"
    unit = "Points" if is_parameter_search(setting) else "Steps"
    return [
        f"Accuracy under {format_attack_threat(setting)} with {defense}",
        f"{unit} x samples: {attacks}. Scored on {prediction}, {repeats} for each image.",
    ]


def _is_same_image(first: Record, second: Record, image_id: int) -> bool:
    """Returns False if two stages recorded different hashes of one image."""
    digests = (record.get("images", {}).get(str(image_id)) for record in (first, second))
    return len({strip_image_revision(digest) for digest in digests if digest}) < 2


def _is_comparable(setting: AttackSetting, attack_record: Record, certify_record: Record) -> bool:
    """Returns whether an attack had the certificates' classifier, images and threat."""
    defense_kind = get_defense_kind(setting)
    if defense_kind in ("barrage", "defense") or setting["targeted"]:
        return False
    if defense_kind == "smoothing" and setting["ensemble"]["rule"] != "vote":
        return False
    threat = setting.get("threat", {setting["norm"]: setting["budget"], "clip": False})
    attacked = attack_record["settings"] | {"threat": threat, "smoothing": setting.get("smoothing")}
    attacked.setdefault("denoiser", None)  # A record has this key only if there is a denoiser.
    certified = {key: certify_record["settings"].get(key) for key in attacked}
    return not list_differences(certified, attacked)


def _compare_with_certificates(
    rows: Sequence[AttackRow], certificates: Mapping[int, CertifyRow]
) -> list[str]:
    """Returns both bounds on the robust accuracy, for the images that also have a certificate."""
    rows = [row for row in rows if row["id"] in certificates]
    if not rows:
        return []
    is_certified = [certificates[row["id"]]["certified_correct"] for row in rows]
    certified_rows = list(itertools.compress(rows, is_certified))
    incorrect_count = sum(row["top1"] + row["abstained"] < 1 - 1e-9 for row in certified_rows)
    abstained_count = sum(row["abstained"] > 0 for row in certified_rows)
    robust_accuracy = format_accuracy([row["top1"] for row in rows])
    return [
        f"On {len(rows):,} images, {format_accuracy(is_certified)} are certified and "
        f"{robust_accuracy} remain correct under attack.",
        f"Of {len(certified_rows):,} certified, {incorrect_count} got an incorrect prediction and "
        f"{abstained_count} an abstention.",
    ]
