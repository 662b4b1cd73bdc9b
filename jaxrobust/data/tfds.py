"""Reads prepared TensorFlow Datasets, with neither TensorFlow nor the network."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxrobust.data.class_names import normalize_class_name
from jaxrobust.data.dataset import Dataset, LazyArray
from jaxrobust.data.decoding import EncodedImages
from jaxrobust.errors import InputError, check_choice, format_truncated_list

_SOURCE_PREFIX = "tfds:"
_INFO_FILE_NAME = "dataset_info.json"
_FEATURE_CLASS_KEYS = ("pythonClassName", "python_class_name", "type")
_BUILTIN_FEATURE_PREFIX = "tensorflow_datasets.core."
_RECORD_CACHE_SIZE = 64
_BUILD_INSTRUCTIONS = (
    "In a separate virtual environment with the packages tensorflow-datasets, tensorflow, "
    "'numpy<2.6', apache-beam, mlcroissant, importlib-resources and pillow, run: "
    "tfds build {} --file_format=array_record"
)


def find_tfds_directory(source: str) -> Path | None:
    """Returns the directory of a prepared dataset's newest version, or None for another format.

    Args:
        source: `tfds:NAME[/CONFIG][:VERSION]`, which must exist, or any path.
    """
    name = source.removeprefix(_SOURCE_PREFIX)
    has_prefix = name != source
    data_directory = Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets"))
    root = (data_directory / name.replace(":", "/") if has_prefix else Path(source)).expanduser()
    if (root / _INFO_FILE_NAME).is_file():
        return root
    patterns = (f"{variant}[0-9]*.*.*[0-9]/{_INFO_FILE_NAME}" for variant in ("", "*/"))
    versions = [info_file.parent for pattern in patterns for info_file in root.glob(pattern)]
    if len(variants := sorted({version.parent for version in versions})) > 1:
        raise InputError(
            f"{root} contains several datasets. Name one of {format_truncated_list(variants)}."
        )
    if not versions and has_prefix:
        raise InputError(f"{root} contains no prepared dataset. {_BUILD_INSTRUCTIONS.format(name)}")
    return max(versions, key=_get_version_sort_key, default=None)


def load_tfds(directory: Path, split: str, size: int) -> Dataset:
    """Returns a prepared dataset whose images and labels are read lazily.

    Args:
        directory: A result of `find_tfds_directory`.
        split: One of the dataset's splits, or a slice of one such as "train[:10%]".
        size: As in `load_dataset`.
    """
    import tensorflow_datasets as tfds

    try:
        _require_builtin_features(directory)
        builder = tfds.builder_from_directory(directory)
    except Exception as error:  # TFDS propagates whatever its parsers raise.
        raise InputError(f"Cannot open the dataset in {directory}: {error}") from error
    info = builder.info
    image_key, label_key = info.supervised_keys or ("image", "label")
    feature_keys = list(info.features.keys())
    feature_types = [
        type(info.features[key]) if key in feature_keys else None for key in (image_key, label_key)
    ]
    if feature_types != [tfds.features.Image, tfds.features.ClassLabel]:
        raise InputError(f"{directory} does not pair an image with one class label.")
    if tfds.core.FileFormat.ARRAY_RECORD not in info.available_file_formats():
        raise InputError(
            f"{directory} does not support random access, because its format is not array_record. "
            f"{_BUILD_INSTRUCTIONS.format(info.name)} --data_dir=DIR"
        )
    # ImageNet's test split has no labels.
    if split == "test" and ("test" not in info.splits or info.name.startswith("imagenet2012")):
        split = "validation"
    check_choice(f"The split of {info.name}", split.partition("[")[0], list(info.splits))
    decoders = {image_key: tfds.decode.SkipDecoding()}
    try:
        source = builder.as_data_source(split, decoders=decoders, file_format="array_record")
    except (ValueError, AssertionError) as error:
        raise InputError(f"Cannot read the split {split} of {directory}: {error}") from error
    records = _TfdsRecords(
        # The cache serves the label that is read directly after its image.
        functools.lru_cache(_RECORD_CACHE_SIZE)(source.__getitem__),
        image_key,
        label_key,
        f"{directory} ({split})",
        info.splits[split].num_bytes,
    )
    ids = np.arange(len(source))
    grey = info.features[image_key].shape[-1] == 1
    return Dataset(
        EncodedImages.from_files(records, len(ids), size, grey),
        LazyArray(records.read_label, ids, (), np.dtype(np.int64)),
        ids,
        class_names=tuple(map(normalize_class_name, info.features[label_key].names)),
        kind="tfds",
    )


def _get_version_sort_key(directory: Path) -> list[str]:
    """Returns a key that orders "1.10.0" after "1.9.0"."""
    return [number.zfill(9) for number in directory.name.split(".")]


def _require_builtin_features(directory: Path) -> None:
    """Raises ValueError for a custom feature class at any depth, whose module TFDS would import."""

    def check_fields(fields: dict[str, Any]) -> None:
        for key, value in fields.items():
            if not isinstance(value, str):
                continue
            if key == "json":
                json.loads(value, object_hook=check_fields)
            elif (
                key in _FEATURE_CLASS_KEYS
                and "." in value
                and not value.startswith(_BUILTIN_FEATURE_PREFIX)
            ):
                raise ValueError(
                    f"its metadata references {value}, and code that a dataset references is "
                    "not imported."
                )

    for path in (directory / _INFO_FILE_NAME, directory / "features.json"):
        if path.exists():
            json.loads(path.read_bytes(), object_hook=check_fields)


@dataclasses.dataclass(frozen=True)
class _TfdsRecords:
    """The `ImageFiles` of one split, and their labels."""

    fetch_record: Callable[[int], Mapping[str, Any]]
    image_key: str
    label_key: str
    split_description: str
    total_bytes: int

    def get_name(self, index: int) -> str:
        return f"record {index} of {self.split_description}"

    def read_bytes(self, index: int) -> bytes:
        return self._read_record(index)[self.image_key]

    def read_label(self, index: int) -> int:
        if (label := self._read_record(index)[self.label_key]) < 0:
            raise InputError(
                f"{self.split_description} has no labels. Choose another split.", parameter="split"
            )
        return label

    def encode_sizes(self, indices: np.ndarray) -> bytes:
        return b"%d" % self.total_bytes

    def _read_record(self, index: int) -> Mapping[str, Any]:
        try:
            return self.fetch_record(index)
        except (RuntimeError, ValueError, IndexError) as error:
            raise InputError(f"Cannot read {self.get_name(index)}: {error}") from error
