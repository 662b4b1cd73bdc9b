"""Adapts a trained model's classes and weights to a new dataset."""

import dataclasses

import jax
import numpy as np

from jaxrobust.data.class_names import ClassNames, load_imagenet_ids, map_names_to_labels
from jaxrobust.errors import InputError
from jaxrobust.models.model import Architecture, Model, Variables
from jaxrobust.runs import schema
from jaxrobust.runs.directory import list_differences

_IMAGENET_CLASS_COUNT = 1000


def choose_class_names(
    data_names: ClassNames | None, class_count: int | None, pretrained: Architecture | None
) -> ClassNames | None:
    """Returns the class names of the model to train, in the order of its logits.

    If the data has a subset of the classes of `pretrained` or of ImageNet, they keep their indices
    among all of those classes.

    Args:
        data_names: The class names of the training data, or None if it has only labels.
        class_count: The requested number of logits, or None for any number.
        pretrained: The architecture of the model to fine-tune, if any.
    """
    if data_names is None:
        return None
    supersets = [pretrained.class_names] if pretrained else []
    if class_count == _IMAGENET_CLASS_COUNT:
        supersets.append(load_imagenet_ids())
    for superset in supersets:
        if superset and set(data_names) <= set(superset) and class_count in (None, len(superset)):
            return superset
    if pretrained and pretrained.class_names is None and pretrained.classes == len(data_names):
        labels = map_names_to_labels(data_names, None, pretrained.classes)
        return tuple(data_names[index] for index in np.argsort(labels))
    if all(name.isdecimal() for name in data_names):
        return tuple(sorted(data_names, key=int))
    return data_names


def adapt_variables(pretrained: Model, target: Architecture) -> Variables:
    """Returns the variables of `pretrained` for `target`, with a zero head if the classes differ.

    Raises:
        InputError: If the networks, normalisations or weight shapes differ.
    """
    source = pretrained.architecture
    _require_same_network(source, target)
    if source.class_names and target.class_names:
        keeps_head = source.class_names == target.class_names
    else:
        keeps_head = source.classes == target.classes
    # The head consists of the variables whose shape changes with the number of classes.
    wider = dataclasses.replace(target, classes=target.classes + 1)

    def adapt_leaf(
        value: np.ndarray, expected: jax.ShapeDtypeStruct, with_extra_class: jax.ShapeDtypeStruct
    ) -> np.ndarray:
        if expected.shape != with_extra_class.shape and not keeps_head:
            return np.zeros(expected.shape, expected.dtype)
        if value.shape != expected.shape:
            raise InputError(
                f"The model to fine-tune cannot take images of shape {target.image_shape}.",
                parameter="pretrained",
            )
        return value

    return jax.tree.map(
        adapt_leaf, pretrained.variables, target.get_variable_shapes(), wider.get_variable_shapes()
    )


def _require_same_network(source: Architecture, target: Architecture) -> None:
    """Raises InputError if the architectures differ in more than fine-tuning can change."""
    adapted = dataclasses.replace(
        source, classes=target.classes, class_names=target.class_names, dtype=target.dtype
    )
    if source.spec.accepts_any_size and source.image_shape[2] == target.image_shape[2]:
        adapted = dataclasses.replace(adapted, image_shape=target.image_shape)
    if differences := list_differences(*map(schema.ARCHITECTURE.encode, (adapted, target))):
        raise InputError(
            f"The model to fine-tune differs from the architecture to train: {differences}.",
            parameter="target",
        )
