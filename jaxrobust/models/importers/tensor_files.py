"""Reads the state dicts in a safetensors file or a PyTorch checkpoint, without PyTorch."""

import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.numpy

from jaxrobust.errors import InputError, format_truncated_list
from jaxrobust.models.importers.messages import MODULE_ROUTE
from jaxrobust.models.importers.torch_formats import PickledTensor, check_size, parse_checkpoint
from jaxrobust.restricted_pickle import Placeholder

Tensors = Mapping[str, np.ndarray]

# The conventional keys of a model's state dict, in order of precedence. "" is the top level.
CONVENTIONAL_KEYS = ("", "state_dict", "model_state_dict", "model", "net")

_MAX_DEPTH = 4
_MAX_STATE_DICTS = 1000
_AVERAGE_PATTERN = re.compile(r"(?i:(?<![a-z])(ema|swa)|avg|averag|shadow)|EMA|Ema|SWA|Swa")
_CAUSE_BY_HEADER = {
    b"version https://git-lfs": "It is a Git LFS pointer. Fetch the file with git lfs pull.",
    b"<!doctype html": "It is an HTML page, probably from a failed download.",
    b"<html": "It is an HTML page, probably from a failed download.",
}


def read_state_dicts(path: Path) -> dict[str, Tensors]:
    """Returns the state dicts in a file, of which there is at least one. No code in it is run.

    Each key joins the dict keys and list indices that lead to the state dict with "/". A pickled
    module of averaged weights appears as an empty state dict, so that it is not overlooked.
    """
    try:
        check_size(path.stat().st_size)
        with path.open("rb") as file:
            _reject_text_file(file)
            if path.suffix == ".safetensors":
                return {"": safetensors.numpy.load_file(path)}
            return _read_checkpoint(file)
    except PermissionError:
        raise
    except InputError as error:
        raise InputError(f"Cannot read {path}. {error}") from error
    except Exception as error:  # A corrupt pickle can raise any type.
        raise InputError(
            f"{path} is corrupt, or is neither a .safetensors file nor a PyTorch checkpoint: "
            f"{type(error).__name__}: {error}"
        ) from error


def read_tensors(path: Path) -> Tensors:
    """Returns the state dict of a file that has exactly one."""
    state_dicts = read_state_dicts(path)
    if len(state_dicts) > 1:
        raise InputError(f"{path} has several state dicts: {format_truncated_list(state_dicts)}.")
    return next(iter(state_dicts.values()))


def is_average_key(key: str) -> bool:
    """Returns whether `key` names an exponential moving average (EMA) or another of weights."""
    return bool(_AVERAGE_PATTERN.search(key))


def _reject_text_file(file: IO[bytes]) -> None:
    header = file.read(64).lstrip().lower()
    file.seek(0)
    for start, cause in _CAUSE_BY_HEADER.items():
        if header.startswith(start):
            raise InputError(cause)


def _read_checkpoint(file: IO[bytes]) -> dict[str, Tensors]:
    contents, read_storage = parse_checkpoint(file)
    pickled_dicts = dict(
        itertools.islice(_find_state_dicts(contents, (), set()), _MAX_STATE_DICTS + 1)
    )
    if len(pickled_dicts) > _MAX_STATE_DICTS:
        raise InputError(f"It contains more than {_MAX_STATE_DICTS:,} state dicts.")
    if not any(pickled_dicts.values()):
        raise InputError(_describe_missing_state_dict(contents))
    state_dicts: dict[str, Tensors] = {}
    for key, tensors in pickled_dicts.items():
        arrays = {name: tensor.read_array(read_storage) for name, tensor in tensors.items()}
        check_size(sum(array.nbytes for array in arrays.values()))  # A stride may be 0.
        state_dicts[key] = arrays
    return state_dicts


def _find_state_dicts(
    node: Any, path: tuple[str, ...], visited_ids: set[int]
) -> Iterator[tuple[str, dict[str, PickledTensor]]]:
    """Yields the key and the tensors of each state dict in `node`, which is at `path`."""
    key = "/".join(path)
    if _is_pickled_module(node) and is_average_key(key):
        yield key, {}
    if not isinstance(node, dict | list | tuple) or id(node) in visited_ids:
        return
    children: Mapping[Any, Any] = node if isinstance(node, dict) else dict(enumerate(node))
    tensors = {
        str(name): child for name, child in children.items() if isinstance(child, PickledTensor)
    }
    if _is_state_dict(key, tensors) and all(map(_is_leaf, children.values())):
        yield key, tensors
    elif len(path) < _MAX_DEPTH:
        visited_ids.add(id(node))
        for name, child in children.items():
            if not _is_leaf(child):
                yield from _find_state_dicts(child, (*path, str(name)), visited_ids)


def _is_state_dict(key: str, tensors: Mapping[str, PickledTensor]) -> bool:
    """Returns whether `tensors` are a model's weights, rather than an optimiser's or a metric's."""
    if key in CONVENTIONAL_KEYS:
        return bool(tensors)
    matrix_names = [name for name, tensor in tensors.items() if len(tensor.shape) > 1]
    if is_average_key(key):  # Some libraries store the average as a list, with no names.
        return bool(matrix_names)
    return any(name.endswith("weight") for name in matrix_names)


def _is_leaf(node: object) -> bool:
    return isinstance(node, PickledTensor | int | float | str | None)


def _is_pickled_module(node: object) -> bool:
    state = node.state if isinstance(node, Placeholder) else None
    return isinstance(state, dict) and "_modules" in state


def _describe_missing_state_dict(contents: Any) -> str:
    values = contents.values() if isinstance(contents, dict) else [contents]
    if module := next(filter(_is_pickled_module, values), None):
        return (
            f"It contains no state dict but a pickled {module.qualified_name}, which needs code "
            "to be run. If you trust the file, read the module with torch.load(path, "
            "weights_only=False) and pass it to load_model(module, image_shape=(H, W, C))."
        )
    keys = f" Its keys are {format_truncated_list(contents)}." if isinstance(contents, dict) else ""
    return f"It contains no state dict in its first {_MAX_DEPTH} levels.{keys} {MODULE_ROUTE}"
