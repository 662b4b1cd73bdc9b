"""The numbered directories of the stage "attack": one per setting, with its rows and images."""

import collections
import io
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxrobust.attacks.scoring import ImageResult
from jaxrobust.data import Dataset
from jaxrobust.data.loading import read_npy
from jaxrobust.errors import InputError
from jaxrobust.runs.atomic_writes import write_durably, write_json
from jaxrobust.runs.code_identity import CodeRegistry
from jaxrobust.runs.digests import RowDigests, hash_settings
from jaxrobust.runs.directory import read_record
from jaxrobust.runs.results import SETTING_FILE, list_attack_directories, read_rows, read_setting
from jaxrobust.runtime import distributed
from jaxrobust.validation import check_images

_TOP1_DIRECTORY = "images"
_TOP5_DIRECTORY = "top5"


def assign_directories(stage_directory: Path, settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns, for each setting, the name of the directory that holds it, or else a new name."""
    names_by_hash: dict[str, str] = {}
    for directory, stored_setting in list_attack_directories(stage_directory).items():
        names_by_hash.setdefault(hash_settings(stored_setting), directory.name)
    numbers = [int(path.name) for path in stage_directory.iterdir() if path.name.isdecimal()]
    new_names = map(str, itertools.count(max(numbers, default=0) + 1))
    assigned_names = collections.defaultdict(new_names.__next__, names_by_hash)
    return [assigned_names[hash_settings(setting)] for setting in settings]


def find_stored_settings(workdir: Path, settings: Sequence[Mapping[str, Any]]) -> list[bool]:
    """Returns whether each setting has a directory in `workdir`. All processes call this together.

    Args:
        workdir: The run directory, which need not exist.
        settings: They may hold a `CodeIdentity`, as the variants of `open_stage` may.
    """
    stored = distributed.run_on_primary(lambda: list_attack_directories(workdir / "attack"))
    if not stored:
        return [False] * len(settings)
    hashes = set(map(hash_settings, stored.values()))
    registry = CodeRegistry(distributed.run_on_primary(lambda: read_record(workdir, "attack")))
    return [hash_settings(registry.resolve_identities(setting)) in hashes for setting in settings]


def create_attack_directory(directory: Path, setting: Mapping[str, Any]) -> None:
    """Creates a directory that `assign_directories` named, or whatever it lacks."""
    for name in (_TOP1_DIRECTORY, _TOP5_DIRECTORY):  # A copy may have dropped an empty one.
        (directory / name).mkdir(parents=True, exist_ok=True)
    if not (directory / SETTING_FILE).exists():
        write_json(directory / SETTING_FILE, setting)


def save_adversarial_images(directory: Path, result: ImageResult) -> None:
    """Writes one image's strongest candidates against top-1 and top-5.

    They count only once their row is written, so a truncated file is never read.
    """
    top1_image, top5_image, row = result
    images_by_path = {
        _get_image_path(directory, row, is_top5=False): top1_image,
        _get_image_path(directory, row, is_top5=True): top5_image,
    }
    for path, image in images_by_path.items():
        buffer = io.BytesIO()
        np.save(buffer, image)
        write_durably(path, buffer.getvalue())


def contains_adversarial_images(source: str) -> bool:
    """Returns whether `source` is a numbered attack directory, or its parent or a child."""
    path = Path(source).expanduser()
    return path.is_dir() and any(
        (path / name / SETTING_FILE).is_file() for name in (".", "..", "1")
    )


def load_adversarial_images(source: Path, unclipped: bool = False) -> Dataset:
    """Returns the attacked images that have a row, with their true labels and ids.

    Args:
        source: A numbered attack directory, or its subdirectory `top5`.
        unclipped: Whether to accept pixels outside [0, 1].
    """
    is_top5 = source.name == _TOP5_DIRECTORY
    directory = source.parent if is_top5 else source
    record = read_record(directory.resolve().parent.parent, "attack")
    rows = []
    if (directory / SETTING_FILE).is_file():
        digests = RowDigests(record, read_setting(directory)) if record else None
        rows = read_rows(directory, digests)
    if not rows:
        raise InputError(
            f"{source} holds no attacked images. Name one of the numbered directories that "
            "jaxrobust attack prints, such as runs/barrage/attack/1."
        )
    paths = [_get_image_path(directory, row, is_top5) for row in rows]
    image_dtype = (np.float32, read_npy(paths[0]).shape)
    images = np.fromiter(map(read_npy, paths), image_dtype, len(paths))
    class_names = record["about"].get("class_names") if record else None
    return Dataset(
        check_images(images, unclipped=unclipped),
        np.array([row["true_label"] for row in rows]),
        np.array([row["id"] for row in rows]),
        class_names=tuple(class_names) if class_names else None,
        kind="attacked",
    )


def load_adversarial_image(directory: Path, row: Mapping[str, Any]) -> np.ndarray:
    """Returns the strongest candidate against top-1 of `row`, as an HWC array."""
    return read_npy(_get_image_path(directory, row, is_top5=False))


def _get_image_path(directory: Path, row: Mapping[str, Any], is_top5: bool) -> Path:
    """A candidate that is the strongest against both top-1 and top-5 is stored once."""
    is_separate = is_top5 and row["chosen_top5"] != row["chosen"]
    return directory / (_TOP5_DIRECTORY if is_separate else _TOP1_DIRECTORY) / f"{row['id']}.npy"
