"""The paths in a stored config, which stay valid when a run moves together with its inputs."""

import contextlib
import copy
import os
from pathlib import Path

from jaxrobust.runs.schema import Json, Record

# The section and the name of each config field that may hold a path.
PATH_FIELDS = (
    ("data", "train"),
    ("data", "test"),
    ("data", "classes"),
    ("model", "run"),
    ("model", "denoiser"),
    ("train", "start"),
    ("attack", "surrogates"),
    ("corruptions", "folder"),
)


def make_relative_paths(config: Json, workdir: Path) -> dict[str, str]:
    """Returns the config's absolute paths relative to `workdir`, by dotted field name."""
    relative_paths = {}
    for section, name in PATH_FIELDS:
        if os.path.isabs(path := config.get(section, {}).get(name, "")):
            with contextlib.suppress(ValueError):  # It is on another Windows drive.
                relative_path = Path(os.path.relpath(path, workdir))
                relative_paths[f"{section}.{name}"] = relative_path.as_posix()
    return relative_paths


def relocate_config(record: Record, workdir: Path) -> Json:
    """Returns the record's config, with the relative path replacing each missing absolute one."""
    config = copy.deepcopy(record["config"])
    for field, relative_path in record.get("relative_paths", {}).items():
        section, _, name = field.partition(".")
        moved_path = os.path.normpath(workdir / relative_path)
        if not os.path.exists(config[section][name]) and os.path.exists(moved_path):
            config[section][name] = moved_path
    return config
