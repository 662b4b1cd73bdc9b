"""Selects one network's weights from a checkpoint, which may have several."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxrobust.errors import InputError, format_truncated_list
from jaxrobust.models.importers.layouts import list_network_prefixes
from jaxrobust.models.importers.messages import MODULE_ROUTE
from jaxrobust.models.importers.tensor_files import CONVENTIONAL_KEYS, Tensors, is_average_key


class WeightSet(NamedTuple):
    """One copy of a network in a checkpoint.

    Attributes:
        key: The `state_dict_key` that selects it: the state dict's key, followed by "/" and
            `prefix` if the state dict has several networks.
        state_dict_key: The key of the state dict that contains it.
        prefix: What precedes the names of the network's tensors, such as "module.".
        tensors: The network's tensors, and those of its wrapper that belong to no other network.
    """

    key: str
    state_dict_key: str
    prefix: str
    tensors: Tensors


def list_candidates(state_dicts: Mapping[str, Tensors], key: str | None) -> list[WeightSet]:
    """Returns the distinct sets of weights that `key` may mean, with the conventional one first.

    Args:
        state_dicts: The result of `read_state_dicts`.
        key: A `WeightSet.key` or its first components. If None, a state dict under a conventional
            key excludes all others except averages of weights, which authors often evaluate.

    Raises:
        InputError: If `key` matches nothing.
    """
    weight_sets = [entry for item in state_dicts.items() for entry in _split_networks(*item)]
    if key is not None:
        weight_sets = _match_key(weight_sets, str(key))
    elif conventional_keys := [name for name in CONVENTIONAL_KEYS if name in state_dicts]:
        plain = [entry for entry in weight_sets if entry.state_dict_key == conventional_keys[0]]
        weight_sets = plain + [
            entry for entry in weight_sets if is_average_key(entry.state_dict_key)
        ]
    first, *others = weight_sets
    return [first, *(entry for entry in others if not _have_equal_tensors(first, entry))]


def make_choice_error(candidates: Sequence[WeightSet]) -> InputError:
    """Returns the error that asks the user to choose among `candidates`."""
    message = (
        f"It contains {len(candidates)} different sets of weights: {_format_keys(candidates)}. "
        "Pass one of these as state_dict_key."
    )
    if any(is_average_key(entry.key) for entry in candidates):
        message += " Published accuracies are often those of the averaged (EMA) weights."
    else:
        message += f" If the model combines them, none is the classifier. {MODULE_ROUTE}"
    return InputError(message, parameter="state_dict_key")


def _split_networks(state_dict_key: str, tensors: Tensors) -> Iterator[WeightSet]:
    """Yields each network in a state dict, as a wrapper for an attack or an EMA has two."""
    prefixes = list_network_prefixes(tensors)
    if len(prefixes) < 2:
        yield WeightSet(state_dict_key or "/", state_dict_key, "".join(prefixes), tensors)
        return
    owner_by_name = {
        name: max(filter(name.startswith, prefixes), key=len, default=None) for name in tensors
    }
    for prefix in prefixes:
        key = f"{state_dict_key}/{prefix.removesuffix('.')}".strip("/") or "/"
        names = (name for name, owner in owner_by_name.items() if owner in (prefix, None))
        yield WeightSet(key, state_dict_key, prefix, {name: tensors[name] for name in names})


def _match_key(weight_sets: list[WeightSet], key: str) -> list[WeightSet]:
    matches = [entry for entry in weight_sets if entry.key == key]
    matches = matches or [entry for entry in weight_sets if entry.key.startswith(f"{key}/")]
    if not matches:
        raise InputError(
            f"It has no weights under state_dict_key={key!r}, only {_format_keys(weight_sets)}.",
            parameter="state_dict_key",
        )
    return matches


def _have_equal_tensors(first: WeightSet, second: WeightSet) -> bool:
    first_tensors, second_tensors = (
        {name.removeprefix(entry.prefix): tensor for name, tensor in entry.tensors.items()}
        for entry in (first, second)
    )
    return first_tensors.keys() == second_tensors.keys() and all(
        np.array_equal(tensor, second_tensors[name]) for name, tensor in first_tensors.items()
    )


def _format_keys(weight_sets: Sequence[WeightSet]) -> str:
    return format_truncated_list((repr(entry.key) for entry in weight_sets), 10)
