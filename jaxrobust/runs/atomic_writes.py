"""File writes that leave no truncated file after a kill or a full disk."""

import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def write_json(path: Path, contents: Mapping[str, Any]) -> None:
    """Replaces `path` atomically with `contents` as indented JSON."""
    write_atomically(path, json.dumps(contents, indent=2).encode())


def write_atomically(path: Path, contents: bytes) -> None:
    """Writes a temporary file and renames it to `path`, so that a kill cannot truncate `path`."""
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        write_durably(temporary_path, contents)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_durably(path: Path, contents: bytes, mode: str = "wb") -> None:
    """Writes to `path`, opened in `mode`, and returns once the bytes are on the disk."""
    try:
        with path.open(mode) as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise make_write_error(path, error.strerror) from error


def make_write_error(path: Path, cause: object) -> OSError:
    """Returns the error for a failed write to `path`, such as one to a full disk."""
    return OSError(
        f"Cannot write {path}: {cause}. Earlier results are intact. Free disk space or fix the "
        "cause, and run the same command again to continue."
    )
