"""Detects a root directory whose subdirectories are splits or file types, and not classes."""

import collections
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxrobust.errors import format_truncated_list

_SPLIT_WORDS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_CONTAINER_NAMES = {"images", "imgs", "img", "jpegimages", "annotations", "annotation"}


def find_layout_error(
    root: Path, image_paths: Mapping[str, Sequence[str]], other_paths: Sequence[str]
) -> str | None:
    """Returns why the subdirectories of `root` do not appear to be classes, or None if they do.

    Args:
        root: The directory, for the message.
        image_paths: For each subdirectory, its images' POSIX paths relative to `root`.
        other_paths: Likewise, all files that are not images.
    """
    children = {name: _list_children(paths) for name, paths in image_paths.items()}
    if splits := _find_splits(children):
        return f"{root} contains splits and not classes. Name one: {root / splits[0]}."
    names_with_other_files = {path.partition("/")[0] for path in other_paths}
    for name, paths in image_paths.items():
        if name.lower() in _CONTAINER_NAMES or (not paths and name in names_with_other_files):
            reason = "is named after a file type" if paths else "has no images"
            return (
                f"{root / name} is not a class, as it {reason}. Labels come only from directory "
                f"names, as in {root}/cat/1.jpg, so sort the images that way or write an .npz file."
            )
    counts = collections.Counter(itertools.chain(*children.values()))
    for name, child_names in children.items():
        nested_classes = sorted(
            child for child in child_names if counts[child] > 1 or len(children) == 1
        )
        if len(nested_classes) > 1:
            return (
                f"The classes in {root} appear to be one level down "
                f"({format_truncated_list(nested_classes)}). Name their parent, such as "
                f"{root / name}."
            )
    return None


def _list_children(paths: Sequence[str]) -> set[str]:
    """Returns the names of the second-level directories in `paths`."""
    return {path.split("/")[1] for path in paths if path.count("/") > 1}


def _find_splits(children: Mapping[str, set[str]]) -> list[str]:
    """Returns the directories that are splits. A name like "bullet_train" does not suffice."""
    exact_names = [name for name in children if name.lower() in _SPLIT_WORDS]
    if len(exact_names) > len(children) / 2:
        return exact_names
    # Maps "seg" to {"train": "seg_train", "test": "seg_test"}.
    groups: dict[tuple[str, ...], dict[str, str]] = collections.defaultdict(dict)
    for name, child_names in children.items():
        words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
        if split_word := next((word for word in words if word in _SPLIT_WORDS), None):
            if len(child_names) > 1:
                return [name]
            groups[tuple(word for word in words if word != split_word)][split_word] = name
    return next((list(group.values()) for group in groups.values() if len(group) > 1), [])
