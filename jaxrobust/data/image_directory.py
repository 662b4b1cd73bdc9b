"""Reads an image directory: one subdirectory of image files for each class."""

import dataclasses
import os
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxrobust.data.class_names import ClassNames, normalize_class_name
from jaxrobust.data.dataset import Dataset
from jaxrobust.data.decoding import EncodedImages
from jaxrobust.data.layout import find_layout_error
from jaxrobust.errors import InputError, format_truncated_list

_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"),
)
_SYSTEM_FILE_NAMES = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")


@dataclasses.dataclass(frozen=True)
class _DirectoryFiles:
    """The `ImageFiles` at `paths`, which are relative to `root`."""

    root: Path
    paths: list[str]

    def get_name(self, index: int) -> str:
        return os.path.join(self.root, self.paths[index])

    def read_bytes(self, index: int) -> bytes:
        with open(self.get_name(index), "rb") as file:
            return file.read()

    def encode_sizes(self, indices: np.ndarray) -> bytes:
        sizes = (os.path.getsize(self.get_name(index)) for index in indices)
        return np.fromiter(sizes, "<i8").tobytes()


class DirectoryListing(NamedTuple):
    """The images in an image directory.

    Attributes:
        paths: POSIX paths relative to the root, in the order of torchvision's ImageFolder.
        labels: Shape (len(paths),). Each image's index in `class_names`.
        class_names: The subdirectories' normalised names.
        layout_error: As in `Dataset`.
    """

    paths: list[str]
    labels: np.ndarray
    class_names: ClassNames
    layout_error: str | None


def load_image_directory(root: Path, size: int, grey: bool) -> Dataset:
    """Returns the images below `root`, read lazily. `size` and `grey` are as in `load_dataset`."""
    listing = list_image_directory(root)
    image_count = len(listing.paths)
    return Dataset(
        EncodedImages.from_files(_DirectoryFiles(root, listing.paths), image_count, size, grey),
        listing.labels,
        np.arange(image_count),
        class_names=listing.class_names,
        kind="folders",
        layout_error=listing.layout_error,
    )


def list_image_directory(root: Path) -> DirectoryListing:
    """Returns the images below `root`, and warns about any other file that is not hidden."""
    entries = _filter_visible(os.listdir(root))
    class_directories = [name for name in entries if (root / name).is_dir()]
    skipped_paths = sorted({*entries} - {*class_directories})
    paths_by_class = {}
    for name in class_directories:
        file_paths = _list_files(root, name)
        paths_by_class[name] = [path for path in file_paths if _has_image_suffix(path)]
        skipped_paths += [path for path in file_paths if not _has_image_suffix(path)]
    paths = [path for class_paths in paths_by_class.values() for path in class_paths]
    if not paths:
        raise InputError(f"{root} has no class directories with images, as in {root}/cat/1.jpg.")
    if skipped_paths:
        warnings.warn(
            f"{len(skipped_paths):,} file(s) in {root} are skipped, because they are in no class "
            f"directory or have no image suffix: {format_truncated_list(skipped_paths)}.",
            stacklevel=2,
        )
    image_counts = [len(class_paths) for class_paths in paths_by_class.values()]
    return DirectoryListing(
        paths,
        np.repeat(np.arange(len(class_directories)), image_counts),
        tuple(map(normalize_class_name, class_directories)),
        find_layout_error(root, paths_by_class, skipped_paths),
    )


def _list_files(root: Path, subdirectory: str) -> list[str]:
    """Returns the visible files at any depth in `subdirectory`, as paths relative to `root`."""

    def raise_error(error: OSError) -> None:
        raise error

    names_by_directory = {}
    visited_paths = set()
    walker = os.walk(root / subdirectory, onerror=raise_error, followlinks=True)
    for directory, child_directories, file_names in walker:
        if (real_path := os.path.realpath(directory)) in visited_paths:
            raise InputError(f"{directory} links to {real_path}, whose images would count twice.")
        visited_paths.add(real_path)
        child_directories[:] = _filter_visible(child_directories)
        relative_path = Path(directory).relative_to(root).as_posix()
        names_by_directory[relative_path] = _filter_visible(file_names)
    return [
        f"{directory}/{name}"
        for directory in sorted(names_by_directory)
        for name in names_by_directory[directory]
    ]


def _filter_visible(names: list[str]) -> list[str]:
    """Returns `names` sorted, without hidden files and those that operating systems create."""
    return sorted(
        name
        for name in names
        if not name.startswith(".") and name.lower() not in _SYSTEM_FILE_NAMES
    )


def _has_image_suffix(path: str) -> bool:
    return path.lower().endswith(_IMAGE_SUFFIXES)
