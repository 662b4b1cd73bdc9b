"""`jaxrobust report`: tables, plots and galleries from stored rows. No model is run."""

import os
import warnings
from collections.abc import Sequence

from jaxrobust.configs import get_config, tss
from jaxrobust.data import Dataset
from jaxrobust.errors import InputError
from jaxrobust.experiments.config import parse_config
from jaxrobust.experiments.datasets import load_recorded_test_data
from jaxrobust.experiments.factories import make_threat
from jaxrobust.reporting.aggregation import group_measurements
from jaxrobust.reporting.documents import format_terminal_report, write_report
from jaxrobust.reporting.measurements import find_runs, read_run
from jaxrobust.reporting.published import TssExperiment
from jaxrobust.runs.directory import PathLike, resolve_workdir
from jaxrobust.runs.schema import Record

__all__ = ["report"]


def report(runs: PathLike | Sequence[PathLike], output: PathLike | None = None) -> str:
    """Writes a report on stored runs, and returns its tables as text for a terminal.

    Args:
        runs: One or several directories. The report covers every run in or below them.
        output: The directory for the report's files. By default, `report` in the first of `runs`.
    """
    paths = [runs] if isinstance(runs, str | os.PathLike) else runs
    roots = [resolve_workdir(path) for path in paths]
    if not roots:
        raise InputError("Name the runs to report on, as in: jaxrobust report runs/rotation")
    messages: list[str] = []
    groups = group_measurements(
        measurement
        for workdir, run_name in find_runs(roots).items()
        for measurement in read_run(workdir, run_name, messages, find_tss_experiment)
    )
    if not groups:
        return format_terminal_report([], [*messages, "There are no results yet."])
    directory = resolve_workdir(output) if output else roots[0] / "report"
    return write_report(groups, directory, _load_test_data, messages)


def find_tss_experiment(name: str) -> TssExperiment | None:
    """Returns the threat and the published accuracy of a shipped TSS config, if `name` is one."""
    if name not in tss.PUBLISHED:
        return None
    return TssExperiment(make_threat(parse_config(get_config(name))), tss.PUBLISHED[name])


def _load_test_data(record: Record) -> Dataset:
    with warnings.catch_warnings(action="ignore"):  # The run has already warned about its data.
        return load_recorded_test_data(record["config"])
