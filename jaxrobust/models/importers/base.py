"""The interface between `models.loading` and the importers."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from jaxrobust.errors import InputError
from jaxrobust.models.model import Model

Normalisation = tuple[Any, Any]  # The mean and the std: each one value, or one for each channel.


class ImportOptions(NamedTuple):
    """The caller's arguments to an importer.

    Attributes:
        normalisation: The user's mean and std, in pixel units.
        fine_tuning: Whether the model will be trained with its normalisation, and so adapts to it.
            An importer may then assume one that the source does not state.
        recorded_fingerprints: The models' fingerprints in a run that is resumed. They cover the
            normalisation, so a match shows which normalisation the run used.
        state_dict_key: Selects one of several sets of weights in a checkpoint.
        network: Selects a key of `NETWORKS`, if several networks have a checkpoint's tensors.
        image_shape: The (H, W, C) of the images, for a network that is imported for one shape.
    """

    normalisation: Normalisation | None = None
    fine_tuning: bool = False
    recorded_fingerprints: Collection[str] = ()
    state_dict_key: str | None = None
    network: str | None = None
    image_shape: tuple[int, ...] | None = None


class Importer(NamedTuple):
    """One kind of model source.

    Attributes:
        description: The sources that it takes, for error messages.
        recognises: Returns whether an object of any type is such a source. It must not access the
            network or import an optional dependency.
        load: Returns the model at a recognised source, with its normalisation, class names and
            preprocessing. For a network that is not built in, it sets `Architecture.spec`.
    """

    description: str
    recognises: Callable[[object], bool]
    load: Callable[[Any, ImportOptions], Model]


def require_inference_options(options: ImportOptions) -> None:
    """Raises InputError if `options` asks for what only a built-in network supports."""
    if options.fine_tuning:
        raise InputError("Only a built-in network can be fine-tuned.", parameter="pretrained")
    if options.state_dict_key is not None:
        raise InputError("state_dict_key is only for the checkpoint of a built-in network.")


def require_image_shape(shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    """Raises InputError unless a network that was imported for `expected` gets that (H, W, C)."""
    if shape != expected:
        raise InputError(
            f"This model takes only NHWC images with image_shape={expected}, got {shape}.",
            parameter="size",
        )
