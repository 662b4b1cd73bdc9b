"""Finds the shipped configs by name. Their files are in the repository's configs/ directory."""

import functools
import re
import runpy
from collections.abc import Callable
from pathlib import Path

from ml_collections import ConfigDict

from jaxrobust.errors import check_choice

__all__ = ["get_config", "list_config_names"]

_WHEEL_DIRECTORY = Path(__file__).parent / "shipped"
_CHECKOUT_DIRECTORY = Path(__file__).parents[2] / "configs"


def get_config(name: str) -> ConfigDict:
    """Returns a new copy of the shipped config `name`, locked so that a mistyped field raises."""
    factories = _load_factories()
    return factories[check_choice("The config's name", name, factories)]()


def list_config_names() -> list[str]:
    """Returns the names that `get_config` accepts, sorted."""
    return sorted(_load_factories())


@functools.cache
def _load_factories() -> dict[str, Callable[[], ConfigDict]]:
    """Maps STEM to `get_config` of the file STEM.py, and STEM_NAME to its `get_NAME_config`."""
    directory = _WHEEL_DIRECTORY if _WHEEL_DIRECTORY.is_dir() else _CHECKOUT_DIRECTORY
    factories = {}
    for path in sorted(directory.rglob("*.py")):
        for function_name, function in runpy.run_path(str(path)).items():
            if match := re.fullmatch(r"get(_\w+)?_config", function_name):
                factories[path.stem + (match[1] or "")] = function
    return factories
