"""Per-image results as JSON Lines.

Each launch of each process appends to a new file. So processes can write concurrently, and a kill
can truncate only the last line of a file, which readers skip.
"""

import json
import time
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxrobust.errors import InputError, check_choice
from jaxrobust.runs.atomic_writes import write_atomically, write_durably
from jaxrobust.runs.digests import DIGEST_KEY, RowDigests
from jaxrobust.runs.directory import SCORING_STAGES, PathLike, read_record, resolve_workdir
from jaxrobust.runs.migrations import migrate_attack_setting
from jaxrobust.runs.schema import Json, Record

SETTING_FILE = "setting.json"


class RowSet(NamedTuple):
    """The rows in one directory that match their stage's record.

    Attributes:
        directory: `STAGE/`, or one of the numbered directories in `attack/`.
        setting: For `attack`, the directory's `AttackSetting`. Otherwise {}.
        rows: In order of id. `runs.rows` has the type for each stage.
    """

    directory: Path
    setting: Json
    rows: list[Any]


class RowWriter:
    """Appends rows to a new file in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._path = _make_file_path(directory)

    def write(self, row: Mapping[str, Any]) -> None:
        """Appends `row`, and returns once it is on the disk."""
        write_durably(self._path, _encode_row(row), "ab")


def load_results(workdir: PathLike, command: str | None = None) -> list[Any]:
    """Returns the stored rows that match the run's record: one dict per image, in order of id.

    Args:
        workdir: The run directory.
        command: "certify", "evaluate", "attack" or "corruptions". The default is the first of these
            that has run in `workdir`. The rows of "attack" are ordered by setting first.
    """
    workdir = resolve_workdir(workdir)
    stages: Sequence[str] = SCORING_STAGES
    if command is not None:
        stages = [check_choice("command", command, SCORING_STAGES)]
    for stage in stages:
        if record := read_record(workdir, stage):
            return [
                row
                for directory, setting, rows in read_stage(workdir, stage, record)
                for row in (attach_setting(rows, directory, setting) if stage == "attack" else rows)
            ]
    commands = dict.fromkeys("evaluate" if stage == "corruptions" else stage for stage in stages)
    raise InputError(
        f"{workdir} holds no results. Run jaxrobust {' or '.join(commands)} there first."
    )


def read_stage(workdir: Path, stage: str, record: Record) -> Iterator[RowSet]:
    """Yields the rows of a scoring stage that match its `record`, directory by directory."""
    settings_by_directory: dict[Path, Json] = {workdir / stage: {}}
    if stage == "attack":
        settings_by_directory = list_attack_directories(workdir / stage)
    for directory, setting in settings_by_directory.items():
        yield RowSet(directory, setting, read_rows(directory, RowDigests(record, setting)))


def read_rows(directory: Path, digests: RowDigests | None = None) -> list[Any]:
    """Returns the first complete row for each id, in order of id, without its digest.

    Args:
        directory: Holds the `.jsonl` files.
        digests: Only rows that match count. None accepts all, for a directory without a record.
    """
    rows: dict[int, Json] = {}
    format_1_files: dict[Path, list[Json]] = {}
    for path in sorted(directory.glob("[!.]*.jsonl")):
        for row in _parse_file(path):
            digest = row.pop(DIGEST_KEY, None)
            if digests is None or digest == digests.get_digest(row["id"]):
                rows.setdefault(row["id"], row)
            elif digest is None and digests.accepts_format_1:
                format_1_files.setdefault(path, []).append(row)
    for row in _iterate_consistent_rows(format_1_files):
        rows.setdefault(row["id"], row)
    return [rows[image_id] for image_id in sorted(rows)]


def copy_format_1_rows(workdir: Path, stage: str, stored: Record, upgraded: Record) -> None:
    """Writes the rows that count under `stored` to new files, with the digests of `upgraded`."""
    for directory, setting, rows in read_stage(workdir, stage, stored):
        if rows:
            digests = RowDigests(upgraded, setting)
            lines = [_encode_row(digests.add_digest(row)) for row in rows]
            write_atomically(_make_file_path(directory), b"".join(lines))


def list_attack_directories(stage_directory: Path) -> dict[Path, Json]:
    """Returns the setting of each numbered directory in `attack/`, in numerical order."""
    directories = [path.parent for path in stage_directory.glob(f"*/{SETTING_FILE}")]
    numbered = [directory for directory in directories if directory.name.isdecimal()]
    numbered.sort(key=lambda directory: int(directory.name))
    return {directory: read_setting(directory) for directory in numbered}


def read_setting(directory: Path) -> Json:
    """Returns the migrated setting of one of the numbered directories in `attack/`."""
    path = directory / SETTING_FILE
    try:
        return migrate_attack_setting(json.loads(path.read_bytes()))
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is corrupt. Move {directory} elsewhere and run again to recompute it."
        ) from error


def attach_setting(
    rows: Sequence[Mapping[str, Any]], directory: Path, setting: Mapping[str, Any]
) -> list[Any]:
    """Returns the rows of a numbered attack directory as `AttackRow`s, with its `setting`."""
    return [{**row, "folder": f"attack/{directory.name}", "setting": setting} for row in rows]


def _make_file_path(directory: Path) -> Path:
    timestamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime())
    return directory / f"{timestamp}-{uuid.uuid4().hex[:8]}.jsonl"


def _encode_row(row: Mapping[str, Any]) -> bytes:
    return json.dumps(row, allow_nan=False).encode() + b"\n"


def _parse_file(path: Path) -> Iterator[Json]:
    *lines, _truncated_line = path.read_bytes().split(b"\n")
    for line_number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
            hash(row["id"])  # Raises unless the line is an object with a usable id.
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"Line {line_number} of {path} is corrupt. Delete that line and run again to "
                "recompute it."
            ) from error
        yield row


def _iterate_consistent_rows(files: dict[Path, list[Json]]) -> Iterator[Json]:
    """Yields the rows of format 1, except from files that disagree with another about an image.

    No launch recomputed a stored row, so such files come from different runs, and nothing says
    which of them the record describes.
    """
    conflicting_paths = _find_conflicting_files(files) if len(files) > 1 else set()
    if conflicting_paths:
        warnings.warn(
            f"Ignoring {', '.join(sorted(map(str, conflicting_paths)))}, which hold different "
            "results for the same image. Run the command again to recompute their rows.",
            stacklevel=2,
        )
    return (row for path, rows in files.items() if path not in conflicting_paths for row in rows)


def _find_conflicting_files(files: dict[Path, list[Json]]) -> set[Path]:
    first_results: dict[int, tuple[Path, Json]] = {}
    conflicting_paths: set[Path] = set()
    for path, rows in files.items():
        for row in rows:
            result = row | {"attacks": None}  # That key holds durations.
            first_path, first_result = first_results.setdefault(row["id"], (path, result))
            if result != first_result:
                conflicting_paths |= {path, first_path}
    return conflicting_paths
