"""Imports user-defined code by reference: `FILE.py:NAME` or `MODULE:NAME`."""

import functools
import os
import pkgutil
import re
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxrobust.errors import InputError, format_suggestion

_REFERENCE_PATTERN = re.compile(r"(.+\.py|[A-Za-z_][\w.]+):([A-Za-z_]\w*)")


def is_import_reference(name: object) -> bool:
    """Returns whether `name` is an import reference, and not an existing path with a colon."""
    return (
        isinstance(name, str)
        and bool(_REFERENCE_PATTERN.fullmatch(name))
        and not os.path.exists(name)
    )


def import_callable(reference: str) -> Callable:
    """Runs the file or imports the module of `reference`, and returns the named callable."""
    source, _, name = reference.rpartition(":")
    if source.endswith(".py"):
        path = Path(source).expanduser().resolve()
        if not path.is_file():
            raise InputError(f"There is no file {path}, which {reference} names.")
        namespace = _run_file(path, path.read_bytes())
    else:
        try:
            namespace = vars(pkgutil.resolve_name(source))
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"Cannot import {reference}: {error}") from error
    if not callable(namespace.get(name)):
        raise InputError(
            f"{source} defines no callable {name}.{format_suggestion(name, namespace)}"
        )
    return namespace[name]


@functools.cache
def _run_file(path: Path, _contents: bytes) -> dict[str, Any]:
    """Returns a file's globals. Each version runs once, so its functions compile once."""
    return runpy.run_path(str(path))
