"""Converts a PyTorch state dict to a `Model` of a built-in network."""

import dataclasses
from collections.abc import Mapping

import numpy as np
from flax import traverse_util

from jaxrobust.data.class_names import load_imagenet_ids
from jaxrobust.errors import InputError, format_truncated_list
from jaxrobust.models.importers.base import ImportOptions, Normalisation
from jaxrobust.models.importers.layouts import IMAGENET, MNIST, StateDictLayout, detect_layout
from jaxrobust.models.importers.messages import MODULE_ROUTE
from jaxrobust.models.importers.tensor_files import Tensors
from jaxrobust.models.model import Architecture, Model, Variables

_COUNTER_NAMES = ("num_batches_tracked", "n_averaged")
_MEAN_NAMES = ("mean", "means", "mu", "new_mean")
_STD_NAMES = ("std", "stds", "sds", "sigma", "new_std")
_TORCH_NAME_BY_FLAX_NAME = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}


def convert_state_dict(tensors: Tensors, options: ImportOptions) -> Model:
    """Returns the built-in network that `tensors` belong to, with batch normalisation not folded.

    The normalisation comes from `tensors`, or else from `options`. A ResNet's layout does not
    determine it: SmoothAdv's checkpoints have the layout of locuslab's, but do not divide by a
    standard deviation. The usual values are therefore assumed only for TSS's MNIST network, for
    fine-tuning torchvision's ImageNet layout, and if they reproduce a recorded fingerprint.

    Raises:
        InputError: If any tensor does not fit, or the network or the normalisation is unknown.
    """
    tensors = {name: value for name, value in tensors.items() if not name.endswith(_COUNTER_NAMES)}
    layout = detect_layout(tensors)
    stored_normalisation = _pop_normalisation(tensors)
    if stored_normalisation and options.normalisation:
        _require_same_normalisation(stored_normalisation, options.normalisation)
    normalisation = stored_normalisation or options.normalisation

    dataset = layout.dataset
    channel_count = _get_axis_size(tensors, layout.prefix + layout.input_layer, 1, default=3)
    class_count = _get_axis_size(tensors, layout.prefix + layout.output_layer, 0, default=1000)
    mean, std = normalisation or (dataset if channel_count == 3 else MNIST).normalisation
    has_imagenet_classes = dataset is IMAGENET and class_count == IMAGENET.class_count
    architecture = Architecture(
        layout.network_name,
        class_count,
        (dataset.image_size, dataset.image_size, channel_count),
        mean,
        std,
        class_names=load_imagenet_ids() if has_imagenet_classes else None,
    )
    variables = _convert_tensors(tensors, architecture, layout)
    architecture = dataclasses.replace(architecture, name=_select_network(layout, options.network))
    model = Model(architecture, variables)
    if (
        normalisation
        or _can_assume_normalisation(architecture, layout, options.fine_tuning)
        or model.fingerprint() in options.recorded_fingerprints
    ):
        return model
    message = (
        "It has no normalisation metadata. Pass mean= and std= (0 and 1 for none). The usual "
        f"values are mean='{mean}' and std='{std}'."
    )
    if _follows_stateless_layer(layout):
        message += (
            " Those are locuslab/smoothing's and TSS's. SmoothAdv's InputCenterLayer has that mean "
            "and std=1."
        )
    raise InputError(message, parameter="normalisation")


def _select_network(layout: StateDictLayout, requested_name: str | None) -> str:
    """Returns the network's name, or raises InputError if only `requested_name` could give it."""
    ambiguity = layout.ambiguity
    if ambiguity and requested_name and requested_name in ambiguity.description_by_network:
        return requested_name
    if ambiguity is None or ambiguity.has_default:
        return layout.network_name
    choices = ", or ".join(
        f"network={name!r} if it {description}"
        for name, description in ambiguity.description_by_network.items()
    )
    raise InputError(
        f"Its tensors do not show {ambiguity.unknown_property}. {MODULE_ROUTE} Or pass {choices}.",
        parameter="network_variant",
    )


def _follows_stateless_layer(layout: StateDictLayout) -> bool:
    """Returns whether the network is second in an `nn.Sequential`, after a layer of no tensors."""
    return layout.prefix.removeprefix("module.").startswith("1.")


def _can_assume_normalisation(
    architecture: Architecture, layout: StateDictLayout, fine_tuning: bool
) -> bool:
    """Returns whether the normalisation of `layout.dataset` is a safe default."""
    dataset = layout.dataset
    if architecture.image_shape[-1] != dataset.channel_count:
        return False
    if architecture.classes != dataset.class_count:
        return False
    if _follows_stateless_layer(layout):
        return layout.has_single_source
    return fine_tuning and dataset is IMAGENET


def _get_axis_size(tensors: Tensors, layer_name: str, axis: int, default: int) -> int:
    """Returns `default` for a missing or misshapen weight, which `_convert_tensors` reports."""
    shape = np.shape(tensors.get(f"{layer_name}.weight", 0))
    return shape[axis] if len(shape) > 1 else default


def _pop_normalisation(tensors: dict[str, np.ndarray]) -> Normalisation | None:
    """Removes and returns the mean and std tensors, if there are any and all their copies agree."""

    def find_tensors(leaf_names: tuple[str, ...]) -> list[str]:
        return [
            name
            for name, tensor in tensors.items()
            if name.split(".")[-1] in leaf_names and tensor.size <= 3
        ]

    def list_distinct_values(names: list[str]) -> list[tuple[float, ...]]:
        return list({tuple(tensors[name].astype(float).ravel().tolist()) for name in names})

    mean_names = find_tensors(_MEAN_NAMES)
    std_names = find_tensors(_STD_NAMES)
    match list_distinct_values(mean_names), list_distinct_values(std_names):
        case [mean], [std]:
            for name in mean_names + std_names:
                del tensors[name]
            return mean, std
    return None


def _require_same_normalisation(stored: Normalisation, requested: Normalisation) -> None:
    stored_values = [np.resize(values, 3) for values in stored]
    requested_values = [np.resize(values, 3) for values in requested]
    if not np.allclose(stored_values, requested_values):
        raise InputError(
            f"It contains the normalisation (mean, std) = {stored}, so pass no other mean and std.",
            parameter="normalisation",
        )


def _convert_tensors(
    tensors: Tensors, architecture: Architecture, layout: StateDictLayout
) -> Variables:
    """Returns `tensors` as the float32 Flax variables of `architecture`."""
    flax_paths = {}
    expected_shapes = {}
    for path, variable in traverse_util.flatten_dict(architecture.get_variable_shapes()).items():
        _, *module_path, leaf_name = path
        layer_name = layout.get_layer_name(*module_path)
        name = f"{layout.prefix}{layer_name}.{_TORCH_NAME_BY_FLAX_NAME[leaf_name]}"
        flax_paths[name] = path
        expected_shapes[name] = variable.shape
    if mismatches := _describe_mismatches(tensors, expected_shapes):
        raise InputError(
            f"Its tensors do not fit {architecture.name}, the most similar built-in network. "
            f"These are {mismatches}. {MODULE_ROUTE}"
        )
    if non_finite_names := [name for name in flax_paths if not np.isfinite(tensors[name]).all()]:
        raise InputError(
            f"These tensors are not finite: {format_truncated_list(non_finite_names)}."
        )
    variables = {}
    for name, path in flax_paths.items():
        array = _transpose_to_flax(tensors[name])
        if reorder := layout.reorderings.get(name.removeprefix(layout.prefix)):
            array = reorder(array)
        variables[path] = np.ascontiguousarray(array, np.float32)
    return traverse_util.unflatten_dict(variables)


def _describe_mismatches(tensors: Tensors, expected_shapes: Mapping[str, tuple[int, ...]]) -> str:
    """Returns a list of the tensors that do not fit Flax's `expected_shapes`, or "" if all do."""
    problems = {
        "missing": [name for name in expected_shapes if name not in tensors],
        "extra": [name for name in tensors if name not in expected_shapes],
        "misshapen": [
            f"{name} {tensors[name].shape}"
            for name, shape in expected_shapes.items()
            if name in tensors and _transpose_to_flax(tensors[name]).shape != shape
        ],
    }
    return "; ".join(
        f"{problem}: {format_truncated_list(names, 10)}"
        for problem, names in problems.items()
        if names
    )


def _transpose_to_flax(tensor: np.ndarray) -> np.ndarray:
    """Transposes a convolution's kernel from OIHW to HWIO, and a dense layer's from OI to IO."""
    return tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
