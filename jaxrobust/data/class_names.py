"""Maps a dataset's class names to the indices of a model's logits."""

import collections
import functools
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxrobust.errors import InputError, format_suggestion, format_truncated_list

ClassNames = tuple[str, ...]

IMAGENET_CLASS_COUNT = 1000
# By label, words that identify a list of English names as ImageNet's, in its usual order.
_IMAGENET_WORDS = {0: "tench", 1: "goldfish", 500: "cliff", 999: "toilet"}


@functools.cache
def load_imagenet_ids() -> ClassNames:
    """Returns the WordNet ids of ILSVRC 2012 (Russakovsky et al., 2015), in label order."""
    return read_class_names(Path(__file__).with_name("imagenet_ids.txt"))


def read_class_names(path: str | Path) -> ClassNames:
    """Returns the normalised lines of a UTF-8 file that has one unique class name on each line."""
    try:
        lines = Path(path).expanduser().read_text("utf-8-sig").strip().splitlines()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} must be UTF-8 text: {error}") from error
    names = tuple(map(normalize_class_name, lines))
    counts = collections.Counter(names)
    if invalid_names := [repr(name) for name, count in counts.items() if count > 1 or not name]:
        raise InputError(
            f"{path} must have one unique class name on each line, but these are empty or "
            f"repeated: {format_truncated_list(invalid_names)}."
        )
    return names


def normalize_class_name(name: str) -> str:
    """Returns `name` stripped and in Unicode NFC, because macOS decomposes accented letters."""
    return unicodedata.normalize("NFC", name).strip()


def map_names_to_labels(
    data_names: Sequence[str], model_names: ClassNames | None, class_count: int
) -> np.ndarray:
    """Returns the logit index of each of a dataset's classes, with shape (len(data_names),).

    Args:
        data_names: The dataset's class names, in the order of its labels.
        model_names: The name of each logit, or None if the model has no names.
        class_count: The number of logits.

    Raises:
        InputError: If a name is unknown to the model, or the mapping is ambiguous.
    """
    has_imagenet_order = class_count == IMAGENET_CLASS_COUNT and (
        model_names is None or all(word in model_names[i] for i, word in _IMAGENET_WORDS.items())
    )
    if has_imagenet_order and set(data_names) <= set(load_imagenet_ids()):
        return _look_up_labels(data_names, load_imagenet_ids())
    if model_names is not None:
        return _look_up_labels(data_names, model_names)
    return _infer_labels(data_names, class_count)


def _look_up_labels(data_names: Sequence[str], model_names: ClassNames) -> np.ndarray:
    """Returns the index in `model_names` of each of `data_names`."""
    label_by_name = {name: label for label, name in enumerate(model_names)}
    if unknown_names := [name for name in data_names if name not in label_by_name]:
        raise InputError(
            f"The model has no class named {format_truncated_list(unknown_names)}; it has "
            f"{format_truncated_list(model_names)}."
            f"{format_suggestion(unknown_names[0], model_names)} Rename the class directories, "
            "fine-tune the model, or list new names for its classes in a file.",
            parameter="class_names",
        )
    repeated_names = {
        name for label, name in enumerate(model_names) if label_by_name[name] != label
    }
    if ambiguous_names := [name for name in data_names if name in repeated_names]:
        raise InputError(
            f"The model has several classes named {format_truncated_list(ambiguous_names)}. "
            "List its classes under unique names in a file.",
            parameter="class_names",
        )
    return np.array([label_by_name[name] for name in data_names])


def _infer_labels(data_names: Sequence[str], class_count: int) -> np.ndarray:
    """Returns labels from the names' positions or numeric values, which must not disagree."""
    candidates = [list(range(class_count))] if len(data_names) == class_count else []
    if all(name.isdecimal() for name in data_names):
        numbers = [int(name) for name in data_names]
        if max(numbers) < class_count:
            candidates.append(numbers)
        elif candidates:
            candidates.append(np.argsort(np.argsort(numbers)).tolist())
    if not candidates or candidates[0] != candidates[-1]:
        raise InputError(
            f"The model's {class_count} classes have no names, so the labels of the dataset's "
            f"{len(data_names)} classes ({format_truncated_list(data_names)}) are ambiguous. "
            "List the model's classes in order, one on each line of a file.",
            parameter="class_names",
        )
    return np.array(candidates[0])
