"""Loads the training, held-out and test images that a config names."""

import dataclasses
from pathlib import Path

import numpy as np

from jaxrobust.data import Dataset, load_dataset
from jaxrobust.data.class_names import ClassNames, map_names_to_labels, read_class_names
from jaxrobust.data.dataset import LazyArray
from jaxrobust.data.ordering import is_ordered_by_class, select_holdout
from jaxrobust.errors import InputError
from jaxrobust.experiments.config import ExperimentConfig, parse_recorded_config
from jaxrobust.runs.adversarial_images import contains_adversarial_images, load_adversarial_images
from jaxrobust.runs.directory import has_output, list_surrogate_runs, read_record
from jaxrobust.runs.schema import Json
from jaxrobust.validation import check_count, check_labels


def load_training_data(config: ExperimentConfig) -> Dataset:
    """Returns the training images without those that `data.holdout` holds out."""
    return split_data(config)[0]


def split_data(config: ExperimentConfig, workdir: Path | None = None) -> tuple[Dataset, Dataset]:
    """Returns the training images and the held-out images of `data.train`.

    The held-out images are evenly spaced in class directories. In other sources they are the last
    images, unless that favours some classes and the run in `workdir` has not already used them.
    """
    data = _load_source(config, "train")
    holdout = config.data.holdout
    requested_count = round(holdout * len(data)) if holdout < 1 else holdout
    name = f"With {len(data):,} images, data.holdout"
    holdout_count = check_count(name, requested_count, 0, len(data) - 1)
    if data.kind == "folders":
        indices = (2 * np.arange(holdout_count) + 1) * len(data) // max(2 * holdout_count, 1)
    else:
        boundary = len(data) - holdout_count
        head = data[:boundary]
        if not _is_tail_biased(data, holdout_count) or (workdir and _was_trained_on(workdir, head)):
            return head, data[boundary:]
        indices = select_holdout(data.labels, holdout_count)
    is_held_out = np.isin(np.arange(len(data)), indices)
    return data[~is_held_out], data[is_held_out]


def _is_tail_biased(data: Dataset, count: int) -> bool:
    """Returns whether the last `count` images misrepresent the classes, or contain all of one."""
    labels = data.labels
    if not count or isinstance(labels, LazyArray):  # TFDS shuffles its records.
        return False
    return is_ordered_by_class(labels) or not np.isin(labels[-count:], labels[:-count]).all()


def _was_trained_on(workdir: Path, data: Dataset) -> bool:
    """Returns whether `workdir`, or one of its surrogates, has a checkpoint trained on `data`."""
    runs = [run for run in (workdir, *list_surrogate_runs(workdir)) if has_output(run, "train")]
    records = filter(None, (read_record(run, "train") for run in runs))
    fingerprints = {record["settings"]["data"] for record in records}
    return bool(fingerprints) and data.compute_fingerprint(strict=False) in fingerprints


def require_class_layout(data: Dataset) -> None:
    """Raises InputError if the classes of `data` are directories that do not look like classes."""
    if data.layout_error:
        raise InputError(
            f"{data.layout_error} If they are classes, list them in a file, one on each line, and "
            "pass --config.data.classes=FILE."
        )


def load_evaluation_data(config: ExperimentConfig, unclipped: bool = False) -> Dataset:
    """Returns the images of `data.test` that `data.first` and `data.every` select.

    Args:
        config: The parsed config.
        unclipped: Whether stored adversarial images may lie outside [0, 1].
    """
    data = select_strided_images(config, _load_source(config, "test", unclipped))
    return dataclasses.replace(data, labels=np.asarray(data.labels))


def load_recorded_test_data(recorded_config: Json) -> Dataset:
    """Returns the result of `load_evaluation_data` for the config in a stage's record."""
    return load_evaluation_data(parse_recorded_config(recorded_config))


def select_strided_images[Data: Dataset](config: ExperimentConfig, data: Data) -> Data:
    """Returns the images whose ids are `data.first` plus a multiple of `data.every`."""
    first_id = check_count("data.first", config.data.first, 0, int(data.ids[-1]))
    stride = config.data.every
    if data.ids[-1] == len(data) - 1:
        return data[first_id::stride]  # A slice is a view, and a mask would copy.
    is_selected = np.isin(data.ids, np.arange(first_id, data.ids[-1] + 1, stride))
    if not is_selected.any():
        raise InputError(
            f"data.first={first_id} and data.every={stride} select no image of {config.data.test}."
        )
    return data[is_selected]


def read_listed_classes(config: ExperimentConfig) -> ClassNames | None:
    """Returns the class names in the file `data.classes`, or None if that field is unset."""
    return read_class_names(config.data.classes) if config.data.classes else None


def relabel_for_model[Data: Dataset](
    data: Data, class_names: ClassNames | None, class_count: int
) -> Data:
    """Returns `data` with labels that index a model's logits. Named classes are matched by name.

    Args:
        data: Labelled images.
        class_names: The model's class names in the order of its logits, if they are known.
        class_count: The number of the model's logits.
    """
    if class_names and len(class_names) != class_count:
        raise InputError(
            f"data.classes names {len(class_names)} classes, but the model has {class_count}."
        )
    if data.class_names:
        return data.remap_labels(map_names_to_labels(data.class_names, class_names, class_count))
    if len(data) and not isinstance(data.labels, LazyArray):
        check_labels(data.labels, len(data), class_count)
    return data


def _load_source(config: ExperimentConfig, field_name: str, unclipped: bool = False) -> Dataset:
    """Returns all images of `data.train` or `data.test`, for a `field_name` of either name."""
    options = config.data
    source = getattr(options, field_name)
    if source is None:
        raise InputError(
            f"No {field_name} data is set. Pass --config.data.{field_name}=FILE.npz or a directory."
        )
    if contains_adversarial_images(source):
        return load_adversarial_images(Path(source).expanduser(), unclipped)
    split = getattr(options, f"{field_name}_split")
    # Callers use `require_class_layout` once they know whether anything confirms the classes.
    return load_dataset(
        source, split, size=options.size or 0, grey=options.grey, check_layout=False
    )
