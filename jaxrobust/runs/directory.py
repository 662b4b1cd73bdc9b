"""Reads a run directory: its stages' records, and differences between settings.

Each stage, such as "train", has a record `STAGE.json` and an output directory `STAGE/`. This module
imports no JAX, so that the command starts quickly.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxrobust._version import __version__
from jaxrobust.errors import InputError, format_truncated_list
from jaxrobust.runs.digests import strip_code_directory
from jaxrobust.runs.migrations import migrate_record
from jaxrobust.runs.paths import relocate_config
from jaxrobust.runs.schema import FORMAT, Record

PathLike = str | os.PathLike[str]

# The stages that store one row per image.
SCORING_STAGES = ("certify", "evaluate", "attack", "corruptions")

# One slash suffices, because pathlib collapses two. A one-letter scheme is a Windows drive.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")
_MAX_SHOWN_LIST_ITEMS = 12


def resolve_workdir(workdir: PathLike) -> Path:
    """Returns the absolute path of `workdir`, and raises InputError if it is a URL."""
    if _URL.match(os.fspath(workdir)):
        raise InputError(
            f"{workdir} is a URL, but run and report directories must be on a mounted file system. "
            "Pass a local or shared path, and copy the directory to or from the URL separately."
        )
    return Path(workdir).expanduser().resolve()


def read_record(workdir: Path, stage: str) -> Record | None:
    """Returns the stage's migrated record, or None if the stage was never started in `workdir`.

    Raises:
        InputError: If the record is corrupt, or if a newer release wrote it.
    """
    path = workdir / f"{stage}.json"
    if not path.is_file():
        return None
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] <= FORMAT:
            record = migrate_record(stage, stored)
            return record | {"config": relocate_config(record, workdir)}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is corrupt or is not a jaxrobust record: {error}") from error
    raise InputError(
        f"{path} has format {stored['format']}, and jaxrobust {__version__} reads up to "
        f"{FORMAT}. Upgrade jaxrobust."
    )


def require_record(workdir: Path, stage: str) -> Record:
    """Returns the stage's migrated record, and raises InputError if there is none."""
    if (record := read_record(workdir, stage)) is None:
        raise InputError(f"{workdir / stage}.json does not exist.")
    return record


def has_output(workdir: Path, stage: str) -> bool:
    """Returns whether the stage has stored a checkpoint or rows, whose names start with a digit."""
    return any("tmp" not in path.name for path in workdir.glob(f"{stage}/[0-9]*"))


def list_surrogate_runs(workdir: Path) -> list[Path]:
    """Returns the run directory of each surrogate, ordered by the time its record was written."""
    record_paths = workdir.glob("surrogates/*/train.json")
    return [path.parent for path in sorted(record_paths, key=os.path.getmtime)]


def list_differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    """Returns "NAME was OLD and is now NEW; ..." for two nested settings, or "" if they are equal.

    Values are compared as JSON. A missing key equals None, and "FILE.py:NAME" may change directory.
    """
    old, new = (dict(flatten_fields(json.loads(json.dumps(x)))) for x in (stored, current))
    return "; ".join(
        f"{name} was {_format_value(old.get(name))} and is now {_format_value(new.get(name))}"
        for name in sorted(old | new)
        if strip_code_directory(old.get(name)) != strip_code_directory(new.get(name))
    )


def flatten_fields(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted name and the value of each leaf of nested mappings."""
    for name, value in fields.items():
        if isinstance(value, Mapping):
            yield from flatten_fields(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _format_value(value: object) -> str:
    if isinstance(value, list):
        return f"[{format_truncated_list(value, _MAX_SHOWN_LIST_ITEMS)}]"
    return str(value)
