"""The contents of all accuracy plots, as curves in panels. `plots` renders them."""

import collections
import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from jaxrobust.certification.result import Span, get_primary_component
from jaxrobust.reporting.aggregation import (
    AccuracyEstimate,
    MeasurementGroup,
    describe_differences,
    group_by,
)
from jaxrobust.reporting.outcomes import is_certified_up_to
from jaxrobust.runs.encoding import decode_threat, get_defense_kind, is_parameter_search
from jaxrobust.runs.rows import AttackRow
from jaxrobust.runs.schema import Json
from jaxrobust.threats.threat import Threat

_AXIS_LABELS = {
    "linf": "L∞ budget, in 255ths",
    "l2": "L₂ budget",
    "k": "Transforms in the barrage, k",
    "steps": "Steps",
    "eot_samples": "Samples per gradient",
    "samples": "Samples in the ensemble",
}
_BUDGET_SCALES = {"linf": 255, "l2": 1}  # From pixel units to those of the axis.
_RADIUS_UNITS = {"rotation": "degrees", "translation": "pixels", "blur": "variance"}
_RADIUS_COUNT = 201
# The stage and the x axis of each plot of a report, besides those against the radius.
_REPORT_SWEEPS = (("attack", "linf"), ("attack", "l2"), ("attack", "k"), ("evaluate", "k"))
# With k = 0 all samples are identical, so an attack takes one and stores other values for these.
_SAMPLE_COUNT_SETTINGS = ("attacks", "definitions", "ensemble", "repeats", "samples")
# In the plot of one attack sweep, the first of these settings that varies is the x axis.
_NUMERIC_ATTACK_SETTINGS = ("budget", "k", "steps", "eot_samples", "samples")
_ATTACK_SCORE_LABELS = {"top1": "Top-1 accuracy", "top5": "Top-5 accuracy", "success": "Target hit"}
_CLEAN_LABEL = "no attack"

type _Series = list[MeasurementGroup]  # The points of one curve, in order of their x values.


@dataclasses.dataclass(frozen=True)
class Curve:
    """Accuracies against one setting.

    Attributes:
        label: Its legend entry, as plain text.
        x_values: The setting's values, in ascending order.
        estimates: The accuracy at each of `x_values`.
        style: "steps" shows, between two x values, the accuracy at the larger one.
        published_points: A paper's results, as (x value, percentage).
        has_published_images: Whether the curve is known to be for that paper's test images.
    """

    label: str
    x_values: Sequence[float]
    estimates: Sequence[AccuracyEstimate]
    style: Literal["points", "steps", "dashed"] = "points"
    published_points: Sequence[tuple[float, float]] = ()
    has_published_images: bool = False


@dataclasses.dataclass(frozen=True)
class Panel:
    """The curves in one pair of axes. The y axis is in percent."""

    x_label: str
    y_label: str
    curves: Sequence[Curve]
    has_integer_x: bool = False


def iterate_report_panels(groups: Sequence[MeasurementGroup]) -> Iterator[tuple[str, list[Panel]]]:
    """Yields the file name, without a suffix, and the panels of each plot of a report."""
    yield from _iterate_radius_panels([group for group in groups if group.first.stage == "certify"])
    yield from _iterate_setting_panels(groups)


def make_sweep_panels(rows: Sequence[AttackRow]) -> list[Panel]:
    """Returns one panel for each score of an attack sweep, or none if no number was swept."""
    if not _list_varying_settings(rows, _NUMERIC_ATTACK_SETTINGS):
        return []
    score_names = ["success"] if rows[0]["setting"]["targeted"] else ["top1", "top5"]
    return [make_sweep_panel(rows, score_name) for score_name in score_names]


def make_sweep_panel(
    rows: Sequence[AttackRow], score_name: str, label_prefix: str = "", shows_clean: bool = True
) -> Panel:
    """Returns a curve for each attack and each value of the other settings of a sweep.

    Args:
        rows: The rows of `attack`. At least one numeric setting must vary among them.
        score_name: "top1", "top5" or "success".
        label_prefix: Precedes each curve's label.
        shows_clean: Whether to add curves of the accuracy without an attack.
    """
    x_name, *other_names = _list_varying_settings(
        rows, [*_NUMERIC_ATTACK_SETTINGS, "gradient", "alone"]
    )
    axis = rows[0]["setting"]["norm"] if x_name == "budget" else x_name
    # By attack name and label, by x value, by image id. Clean scores recur, and count once.
    scores: dict[tuple[str, str], dict[float, dict[int, float]]] = collections.defaultdict(dict)
    for row in rows:
        setting: Json = dict(row["setting"])
        x_value = setting[x_name] * _BUDGET_SCALES.get(axis, 1)
        for attack_name, attack_scores in _get_scores_by_attack(
            row, score_name, shows_clean
        ).items():
            details = [
                f"{name}={setting[name]}"
                for name in other_names
                if attack_name != _CLEAN_LABEL or name in ("k", "samples")
            ]
            label = ", ".join([label_prefix + attack_name, *details])
            points = scores[attack_name, label]
            points.setdefault(x_value, {})[row["id"]] = attack_scores[score_name]
    curves = []
    for (attack_name, label), points in scores.items():
        x_values = sorted(points)
        estimates = [AccuracyEstimate.from_outcomes([[*points[x].values()]]) for x in x_values]
        is_clean = attack_name == _CLEAN_LABEL
        curves.append(Curve(label, x_values, estimates, "dashed" if is_clean else "points"))
    return Panel(_AXIS_LABELS[axis], _ATTACK_SCORE_LABELS[score_name], curves, x_name != "budget")


def estimate_certified_accuracies(
    group: MeasurementGroup, radii: np.ndarray
) -> list[AccuracyEstimate]:
    """Returns the certified accuracy of a group of the stage "certify" at each of `radii`."""
    outcomes = [is_certified_up_to(measurement.rows, radii) for measurement in group.measurements]
    return list(map(AccuracyEstimate.from_outcomes, np.stack(outcomes, axis=1)))


def get_certified_threat(group: MeasurementGroup) -> Threat:
    """Returns the threat of a group of the stage "certify"."""
    return decode_threat(group.first.settings["threat"])


def _list_varying_settings(rows: Sequence[AttackRow], names: Sequence[str]) -> list[str]:
    return [name for name in names if len({row["setting"].get(name) for row in rows}) > 1]


def _get_scores_by_attack(row: AttackRow, score_name: str, shows_clean: bool) -> dict[str, Any]:
    """Returns the scores of each named attack, or the overall scores of the default suite."""
    scores: dict[str, Any] = {"default": row}
    if not row["setting"]["default"]:
        scores = {name: row["scores"][name] for name in row["setting"]["attacks"]}
    if shows_clean and score_name != "success":
        scores[_CLEAN_LABEL] = row["scores"]["clean"]
    return scores


def _iterate_radius_panels(groups: Sequence[MeasurementGroup]) -> Iterator[tuple[str, list[Panel]]]:
    by_component = group_by(
        groups, lambda group: get_primary_component(get_certified_threat(group))
    )
    for component, component_groups in by_component.items():
        labels = _make_labels([[group] for group in component_groups], "radius")
        curves = list(map(_make_radius_curve, component_groups, labels, strict=True))
        unit = f", in {_RADIUS_UNITS[component]}" if component in _RADIUS_UNITS else ""
        panel = Panel(f"Radius of {component}{unit}", "Certified accuracy", curves)
        yield f"certified_{component}", [panel]


def _make_radius_curve(group: MeasurementGroup, label: str) -> Curve:
    threat_radius = Span.from_threat(get_certified_threat(group)).radius
    row_radii = (row["radius"] for measurement in group.measurements for row in measurement.rows)
    radii = np.linspace(0, max(threat_radius, *row_radii), _RADIUS_COUNT)
    return Curve(
        label,
        radii.tolist(),
        estimate_certified_accuracies(group, radii),
        style="steps",  # Between two radii, only the accuracy at the larger one is certified.
        published_points=_list_published_points([threat_radius], [group], "certified"),
        has_published_images=group.first.published.has_same_images,
    )


def _iterate_setting_panels(
    groups: Sequence[MeasurementGroup],
) -> Iterator[tuple[str, list[Panel]]]:
    series_by_plot = {
        (stage, axis): _list_series([group for group in groups if group.first.stage == stage], axis)
        for stage, axis in _REPORT_SWEEPS
    }
    swept_groups = {
        group
        for all_series in series_by_plot.values()
        for series in all_series
        if len(series) > 1
        for group in series
    }
    for (stage, axis), all_series in series_by_plot.items():
        # A group that is in no sweep is plotted once, against its budget.
        shown_series = [
            series
            for series in all_series
            if len(series) > 1 or (axis != "k" and series[0] not in swept_groups)
        ]
        metrics = dict.fromkeys(
            name for series in shown_series for name in series[0].first.outcomes
        )
        if metrics:
            panels = [_make_setting_panel(shown_series, axis, metric) for metric in metrics]
            yield f"{stage}_{axis}", panels


def _make_setting_panel(all_series: Sequence[_Series], axis: str, metric: str) -> Panel:
    curves = []
    for series, label in zip(all_series, _make_labels(all_series, axis), strict=True):
        if groups := [group for group in series if metric in group.first.outcomes]:
            x_values = [_get_x_value(group, axis) for group in groups]
            curve = Curve(
                label,
                x_values,
                [group.estimate_accuracy(metric) for group in groups],
                published_points=_list_published_points(x_values, groups, metric),
                has_published_images=all(group.first.published.has_same_images for group in groups),
            )
            curves.append(curve)
    return Panel(_AXIS_LABELS[axis], metric.capitalize(), curves, has_integer_x=axis == "k")


def _list_published_points(
    x_values: Sequence[float], groups: Sequence[MeasurementGroup], metric: str
) -> list[tuple[float, float]]:
    return [
        (x_value, group.first.published.percentages[metric])
        for x_value, group in zip(x_values, groups, strict=True)
        if metric in group.first.published.percentages
    ]


def _list_series(groups: Sequence[MeasurementGroup], axis: str) -> list[_Series]:
    """Returns the sets of groups that differ only in their value on `axis`."""
    groups = sorted(
        (group for group in groups if _has_x_value(group, axis)),
        key=lambda group: _get_x_value(group, axis),
    )
    undefended = [
        group
        for group in groups
        if axis == "k" and group.first.stage == "attack" and _get_x_value(group, axis) == 0
    ]
    series_by_settings = group_by(
        (group for group in groups if group not in undefended),
        lambda group: json.dumps(_get_series_settings(group, axis)),
    )
    # An attack with k = 0 starts each series that it matches except in its sample counts.
    all_series = []
    for series in series_by_settings.values():
        starts = [group for group in undefended if _differ_only_in_k(group, series[0])]
        all_series.append(starts[:1] + series)
    return all_series


def _differ_only_in_k(first: MeasurementGroup, second: MeasurementGroup) -> bool:
    """Returns whether two attacks are equal except in k and in their sample counts."""

    def get_compared_settings(group: MeasurementGroup) -> Json:
        settings = _get_series_settings(group, "k")
        compared = {
            key: value for key, value in settings.items() if key not in _SAMPLE_COUNT_SETTINGS
        }
        return compared | {"names": settings["default"] or list(group.first.settings["attacks"])}

    return get_compared_settings(first) == get_compared_settings(second)


def _has_x_value(group: MeasurementGroup, axis: str) -> bool:
    if axis == "k":
        return group.first.display_settings["k"] is not None
    settings = group.first.settings
    return not is_parameter_search(settings) and settings["norm"] == axis


def _get_x_value(group: MeasurementGroup, axis: str) -> float:
    if axis == "k":
        return group.first.display_settings["k"]
    return group.first.settings["budget"] * _BUDGET_SCALES[axis]


def _get_series_settings(group: MeasurementGroup, axis: str) -> Json:
    """Returns the settings that all points of a curve against `axis` have in common."""
    settings = group.first.settings | group.first.display_settings
    if get_defense_kind(group.first.settings) == "barrage":
        settings["barrage"] = settings["barrage"] | {"k": None}
    settings |= {"images": len(group.first.rows), "seeds": len(group.measurements)}
    axis_settings = {"k": ["k"], "radius": []}.get(axis, ["threat", "budget"])
    return {name: value for name, value in settings.items() if name not in axis_settings}


def _make_labels(all_series: Sequence[_Series], axis: str) -> list[str]:
    """Returns, for each series, its run's name and what distinguishes it within that run."""
    indices_by_run = group_by(
        range(len(all_series)), lambda index: all_series[index][-1].first.run_name
    )
    differences: dict[int, str] = {}
    for indices in indices_by_run.values():
        settings = [_get_series_settings(all_series[index][-1], axis) for index in indices]
        differences |= zip(indices, describe_differences(settings), strict=True)
    return [
        _format_label(series, differences[index], axis) for index, series in enumerate(all_series)
    ]


def _format_label(series: _Series, difference: str, axis: str) -> str:
    last_group = series[-1]
    items = [last_group.first.run_name]
    if (seed_count := len(last_group.measurements)) > 1:
        items.append(f"mean of {seed_count} seeds")
    if difference:
        items.append(difference)
    if axis == "radius":
        items.append(last_group.first.display_settings["threat"])
    if any(group.first.missing_row_count for group in series):
        items.append("unfinished")
    return "; ".join(items)
