"""Loads the model that a config names, for scoring or fine-tuning."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from jaxrobust.data.class_names import ClassNames
from jaxrobust.data.preprocessing import DEFAULT_PREPROCESSING, Preprocessing
from jaxrobust.errors import InputError
from jaxrobust.experiments.config import ExperimentConfig
from jaxrobust.experiments.datasets import read_listed_classes
from jaxrobust.interfaces import Classifier
from jaxrobust.models import Model
from jaxrobust.models.denoising.classifier import denoise
from jaxrobust.models.denoising.loading import load_denoiser
from jaxrobust.models.importers import torch_callback
from jaxrobust.models.loading import import_model, is_importable
from jaxrobust.plugins import import_callable, is_import_reference
from jaxrobust.runs.code_identity import CodeIdentity
from jaxrobust.runs.custom_code import identify_function, load_custom_classifier
from jaxrobust.runs.directory import SCORING_STAGES, has_output, read_record, resolve_workdir
from jaxrobust.runs.loading import make_normalization, read_stored_model
from jaxrobust.runs.schema import Json, Record
from jaxrobust.sampling.model_checks import require_logits
from jaxrobust.validation import is_torch_module

_DEFAULT_NORMALIZATION = (0.5, 0.5)  # The defaults of `model.mean` and `model.std`.


class LoadedModel(NamedTuple):
    """The classifier that a command scores.

    Attributes:
        classifier: A function from a batch of images to logits.
        class_count: The number of logits.
        class_names: The name of each logit's class, if the names are known.
        fingerprint: Identifies the weights and any user-defined code.
        training_record: The record of the run that trained the model, if there is one.
        preprocessing: The resize and crop that the model's source states for image files.
        denoiser_settings: Identifies the denoiser in `classifier` and its σ, if there is one.
    """

    classifier: Classifier
    class_count: int
    class_names: ClassNames | None
    fingerprint: str | CodeIdentity
    training_record: Record | None
    preprocessing: Preprocessing = DEFAULT_PREPROCESSING
    denoiser_settings: Json | None = None


def read_model(
    source: Any,
    config: ExperimentConfig,
    workdir: Path,
    *,
    fine_tuning: bool = False,
    image_shape: tuple[int, ...] | None = None,
) -> Model:
    """Returns a model as it is stored, with its weights on the host.

    Args:
        source: A run directory, a model's file, a name on the Hugging Face Hub, or a module.
        config: The parsed config, for `model` and `weights`.
        workdir: The directory of the run that uses the model. If it has recorded the fingerprint
            of `source`, the model is imported as it was then.
        fine_tuning: Whether the model is `train.start`, and not a model to score.
        image_shape: The (H, W, C) of the data, for a network that is imported for one shape.
    """
    options = config.model
    if not is_importable(source):
        network = options.name if is_import_reference(options.name) else None
        return read_stored_model(source, None, network)
    normalization = make_normalization(config.weights.mean, config.weights.std)
    fingerprints = _list_recorded_fingerprints(workdir, fine_tuning)
    model = import_model(
        source,
        normalization,
        fine_tuning=fine_tuning,
        recorded_fingerprints=fingerprints,
        state_dict_key=config.weights.key,
        network=options.name,
        image_shape=image_shape,
    )
    statistics: dict[str, Any] = {"mean": options.mean, "std": options.std}
    requested = dataclasses.replace(model.architecture, **statistics)
    is_overridden = (options.mean, options.std) != _DEFAULT_NORMALIZATION
    if not normalization and is_overridden and requested != model.architecture:
        raise InputError(
            f"model.mean and model.std are not those of {source}. If it was trained with them, "
            "pass them as weights.mean and weights.std."
        )
    return model


def _list_recorded_fingerprints(workdir: Path, fine_tuning: bool) -> list[str]:
    """Returns the fingerprints of the model that `workdir` was fine-tuned from, or has scored."""
    stages = ("train",) if fine_tuning else SCORING_STAGES
    key = "start" if fine_tuning else "checkpoint"
    records = (read_record(workdir, stage) for stage in stages if has_output(workdir, stage))
    return [record["settings"].get(key, "") for record in records if record]


def load_evaluation_model(
    config: ExperimentConfig, workdir: Path, image_shape: tuple[int, ...]
) -> LoadedModel:
    """Returns the model of `model.run` or of `workdir`, after `model.denoiser` if that is set.

    User-defined code is fingerprinted on images of `image_shape`, (height, width, channels).
    """
    loaded_model = _load_base_model(config, workdir, image_shape)
    if config.model.denoiser is None:
        return loaded_model
    sigma = config.smoothing.pixel
    denoiser = load_denoiser(config.model.denoiser, config.model.dtype)
    return loaded_model._replace(
        classifier=denoise(loaded_model.classifier, denoiser, sigma),
        denoiser_settings={"checkpoint": denoiser.fingerprint(), "sigma": sigma},
    )


def _load_base_model(
    config: ExperimentConfig, workdir: Path, image_shape: tuple[int, ...]
) -> LoadedModel:
    source = config.model.run or str(workdir)
    class_names = read_listed_classes(config)
    fingerprint: str | CodeIdentity
    classifier = load_custom_classifier(source) if is_import_reference(source) else None
    is_module = is_torch_module(classifier)
    if classifier is not None and not is_module:
        if config.model.dtype != "float32":
            raise InputError(f"model.dtype cannot change {source}. Cast the model in that code.")
        roots: list[object] = [import_callable(source), classifier]
        fingerprint, class_count = _identify_classifier(classifier, image_shape, roots)
        return LoadedModel(classifier, class_count, class_names, fingerprint, None)
    stored_model = read_model(
        classifier if is_module else source, config, workdir, image_shape=image_shape
    )
    architecture = stored_model.architecture
    model = stored_model.prepare_for_inference(config.model.dtype)
    fingerprint = stored_model.fingerprint()
    # The fingerprint covers an exported graph, but not the code of a network or of a callback.
    is_callback = is_module and architecture.name == torch_callback.NETWORK_NAME
    if is_callback or is_import_reference(architecture.name):
        roots = [import_callable(source if is_callback else architecture.name), fingerprint]
        fingerprint, _ = _identify_classifier(model, image_shape, roots)
    is_run = not is_module and not is_importable(source)
    record = read_record(resolve_workdir(source), "train") if is_run else None
    return LoadedModel(
        classifier=model,
        class_count=architecture.classes,
        class_names=class_names or architecture.class_names,
        fingerprint=fingerprint,
        training_record=record,
        preprocessing=stored_model.preprocessing,
    )


def _identify_classifier(
    classifier: Classifier, image_shape: tuple[int, ...], roots: list[object]
) -> tuple[CodeIdentity, int]:
    """Returns the identity of a classifier whose code is in `roots`, and its number of logits."""
    identity, logits = identify_function(classifier, image_shape, roots)
    require_logits(logits, 2)
    return identity, logits.shape[1]
