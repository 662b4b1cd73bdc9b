"""Assembles a report's tables, plots and galleries into files and into text for a terminal."""

from collections.abc import Callable, Sequence
from pathlib import Path

from jaxrobust.data import Dataset
from jaxrobust.reporting.aggregation import MeasurementGroup, group_by
from jaxrobust.reporting.galleries import save_report_galleries
from jaxrobust.reporting.plots import save_report_plots
from jaxrobust.reporting.tables import make_data_table, make_display_table
from jaxrobust.runs.directory import SCORING_STAGES
from jaxrobust.runs.schema import Record
from jaxrobust.tables import (
    Table,
    escape_control_characters,
    escape_markdown,
    format_csv,
    format_latex,
    format_markdown,
    format_terminal,
)


def write_report(
    groups: Sequence[MeasurementGroup],
    directory: Path,
    load_test_data: Callable[[Record], Dataset],
    warnings: Sequence[str],
) -> str:
    """Writes `report.md`, each stage's table as CSV and LaTeX, and all figures.

    Args:
        groups: One for each table row.
        directory: The output directory, which is created if necessary.
        load_test_data: See `save_report_galleries`.
        warnings: Sentences about the runs, such as which are unfinished.

    Returns:
        The tables, the warnings and the names of the files, as text for a terminal.
    """
    directory.mkdir(parents=True, exist_ok=True)
    warnings = list(warnings)
    figure_names = save_report_plots(groups, directory)
    figure_names += save_report_galleries(groups, directory, load_test_data, warnings)
    groups_by_stage = group_by(groups, lambda group: group.first.stage)
    tables = {
        stage: make_display_table(groups_by_stage[stage])
        for stage in SCORING_STAGES
        if stage in groups_by_stage
    }
    files = {"report.md": _format_markdown_report([*tables.values()], warnings, figure_names)}
    for stage, table in tables.items():
        files[f"{stage}.csv"] = format_csv(make_data_table(groups_by_stage[stage]))
        files[f"{stage}.tex"] = format_latex(table)
    for file_name, text in files.items():
        (directory / file_name).write_text(text, "utf-8", newline="")
    file_list = f"In {directory}: {', '.join([*files, *figure_names])}"
    return format_terminal_report([*tables.values()], [*warnings, file_list])


def format_terminal_report(tables: Sequence[Table], messages: Sequence[str]) -> str:
    """Returns `tables`, followed by one line for each of `messages`."""
    sections = [format_terminal(table, header_rule=True) for table in tables]
    return "\n\n".join([*sections, "\n".join(map(escape_control_characters, messages))])


def _format_markdown_report(
    tables: Sequence[Table], warnings: Sequence[str], figure_names: Sequence[str]
) -> str:
    blocks = ["# Robustness", *map(escape_markdown, warnings), *map(format_markdown, tables)]
    blocks += [f"![]({name})" for name in figure_names]
    return "\n\n".join(blocks) + "\n"
