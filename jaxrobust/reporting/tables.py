"""The contents of a report's tables. `jaxrobust.tables` formats them."""

import json
from collections.abc import Sequence

from jaxrobust.reporting.aggregation import MeasurementGroup, describe_differences, group_by
from jaxrobust.tables import Table, TableCell

_TITLES = {
    "certify": "Certified accuracy",
    "evaluate": "Accuracy",
    "attack": "Accuracy under attack",
    "corruptions": "Accuracy under corruptions",
}


def make_display_table(groups: Sequence[MeasurementGroup]) -> Table:
    """Returns a table with one row for each of one stage's `groups`.

    Settings that all rows have in common go into the title, and empty columns are omitted.
    """
    columns: dict[str, Sequence[TableCell]] = {}
    common_settings = []
    for name, values in _make_setting_columns(groups).items():
        if len(set(values)) > 1:
            columns[name] = values
        else:
            common_settings.append(f"{name}: {values[0]}")
    for metric in dict.fromkeys(metric for group in groups for metric in group.first.outcomes):
        columns[metric] = [_format_estimate(group, metric) for group in groups]
        columns[f"published {metric}"] = [
            group.first.published.percentages.get(metric) for group in groups
        ]
    notes = list(dict.fromkeys(note for group in groups for note in group.notes))
    columns["notes"] = [_format_note_references(group, notes) for group in groups]
    columns = {
        name: cells
        for name, cells in columns.items()
        if any(cell not in (None, "") for cell in cells)
    }
    title = f"{_TITLES[groups[0].first.stage]} in percent, with 95% intervals."
    return Table(
        header=list(columns),
        rows=list(zip(*columns.values(), strict=True)),
        title=f"{title} {'; '.join(common_settings)}",
        notes=[f"({number}) {note}" for number, note in enumerate(notes, 1)],
    )


def make_data_table(groups: Sequence[MeasurementGroup]) -> Table:
    """Returns a table for CSV: one row per group and metric, and one column per number."""
    setting_columns = _make_setting_columns(groups)
    rows = []
    for index, group in enumerate(groups):
        settings = [values[index] for values in setting_columns.values()]
        is_finished = not group.first.missing_row_count
        for metric in group.first.outcomes:
            numbers = (
                *group.estimate_accuracy(metric),
                group.first.published.percentages.get(metric),
            )
            rounded = [None if number is None else round(number, 4) for number in numbers]
            rows.append([*settings, metric, *rounded, is_finished, " ".join(group.notes)])
    number_names = ["percent", "low", "high", "sd", "published"]
    return Table([*setting_columns, "measure", *number_names, "finished", "notes"], rows)


def _make_setting_columns(groups: Sequence[MeasurementGroup]) -> dict[str, list[TableCell]]:
    """Returns the columns that describe `groups`, except those that are None in every row."""
    differences: dict[MeasurementGroup, str] = {}
    for similar in group_by(
        groups, lambda group: json.dumps(group.first.display_settings)
    ).values():
        descriptions = describe_differences([group.first.settings for group in similar])
        differences |= zip(similar, descriptions, strict=True)
    rows = [
        {
            "run": ", ".join(measurement.run_name for measurement in group.measurements),
            **group.first.display_settings,
            "other settings": differences[group] or None,
            "seeds": len(group.measurements),
            "images": len(group.first.rows),
        }
        for group in groups
    ]
    return {
        name: [row[name] for row in rows]
        for name in rows[0]
        if any(row[name] is not None for row in rows)
    }


def _format_estimate(group: MeasurementGroup, metric: str) -> str | None:
    if metric not in group.first.outcomes:
        return None
    estimate = group.estimate_accuracy(metric)
    text = f"{estimate.mean:.1f} ({estimate.low:.1f} to {estimate.high:.1f})"
    return text if estimate.seed_std is None else f"{text}, sd {estimate.seed_std:.1f}"


def _format_note_references(group: MeasurementGroup, all_notes: list[str]) -> str:
    references = [str(all_notes.index(note) + 1) for note in group.notes]
    if group.first.missing_row_count:
        references.insert(0, "unfinished")
    return ", ".join(references)
