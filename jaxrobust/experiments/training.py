"""`jaxrobust train` for a classifier, and the trainers that a config describes."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from jaxrobust.attacks.base import MAX_STEPS
from jaxrobust.attacks.constraints import get_norm_and_radius
from jaxrobust.attacks.registry import GRADIENT_ATTACKS
from jaxrobust.data import Dataset
from jaxrobust.defenses import Barrage, Smoothing, Transform
from jaxrobust.errors import InputError, check_choice
from jaxrobust.experiments.config import ExperimentConfig, parse_config
from jaxrobust.experiments.datasets import (
    load_evaluation_data,
    read_listed_classes,
    relabel_for_model,
    require_class_layout,
    split_data,
)
from jaxrobust.experiments.factories import (
    make_certification_method,
    make_defense,
    make_evaluated_defenses,
    make_threat,
)
from jaxrobust.experiments.loading import read_model
from jaxrobust.models.model import Architecture, Model, Variables
from jaxrobust.plugins import is_import_reference
from jaxrobust.runs.directory import SCORING_STAGES, PathLike, has_output, resolve_workdir
from jaxrobust.training.adversarial import Adversary
from jaxrobust.training.augmentation import Augmentation
from jaxrobust.training.fine_tuning import adapt_variables, choose_class_names
from jaxrobust.training.loop import LoopOptions, run_training
from jaxrobust.training.objectives import ClassifierTrainer
from jaxrobust.training.trainer import OPTIMIZERS
from jaxrobust.validation import check_count


def train(config: ConfigDict, workdir: PathLike, extra: Sequence[Transform] = ()) -> Model:
    """Trains the config's classifier, and returns it for inference.

    Args:
        config: The experiment's config.
        workdir: The run directory. Training resumes from its last checkpoint.
        extra: User-defined transforms to add to a barrage.
    """
    parsed = parse_config(config)
    if parsed.surrogate.transforms is not None:
        raise InputError("This config is for jaxrobust.experiments.surrogates.train.")
    workdir = resolve_workdir(workdir)
    is_resumed = has_output(workdir, "train")
    data, held_out = split_data(parsed, workdir)
    if not (parsed.data.classes or is_resumed):
        require_class_layout(data)
    source = parsed.train.start
    pretrained = read_model(source, parsed, workdir, fine_tuning=True) if source else None
    trainer = make_classifier_trainer(parsed, data, extra, pretrained)
    architecture = trainer.model
    data = relabel_for_model(data, architecture.class_names, architecture.classes)
    held_out = relabel_for_model(held_out, architecture.class_names, architecture.classes)
    if not is_resumed and any(has_output(workdir, stage) for stage in SCORING_STAGES):
        raise InputError(f"{workdir} contains another model's results. Choose another --workdir.")
    _warn_about_evaluation_config(parsed, data, extra)
    validate = functools.partial(trainer.compute_validation_metrics, held_out)
    run_training(
        trainer,
        data,
        workdir,
        make_loop_options(parsed),
        initial_variables=_adapt_pretrained(pretrained, architecture) if pretrained else None,
        extra_settings={"start": pretrained.fingerprint() if pretrained else None},
        validate=validate if len(held_out) else None,
    )
    return read_model(str(workdir), parsed, workdir).prepare_for_inference(architecture.dtype)


def make_classifier_trainer(
    config: ExperimentConfig,
    data: Dataset,
    extra: Sequence[Transform] = (),
    pretrained: Model | None = None,
) -> ClassifierTrainer:
    """Returns the trainer of `config.train` and `config.model`.

    Args:
        config: The parsed config.
        data: The training images.
        extra: User-defined transforms to add to a barrage.
        pretrained: The model of `train.start`, if that is set.
    """
    options = config.train
    return ClassifierTrainer(
        **make_schedule_fields(config, len(data)),
        model=make_architecture(config, data, pretrained),
        augmentation=make_augmentation(config, data.image_shape, extra),
        consistency=options.consistency,
        entropy=options.entropy,
        ensemble=options.ensemble,
        augmix=options.augmix,
        adversary=_make_adversary(config),
    )


def make_schedule_fields(config: ExperimentConfig, image_count: int) -> dict[str, Any]:
    """Returns the fields of the base class `Trainer`, for `image_count` training images."""
    options = config.train
    if not is_import_reference(options.optimizer):
        check_choice("train.optimizer", options.optimizer, OPTIMIZERS)
    return {
        "seed": config.seed,
        "epochs": options.epochs,
        "batch_size": options.batch_size,
        "steps": math.ceil(options.epochs * image_count / options.batch_size),
        "optimizer": options.optimizer,
        "learning_rate": options.learning_rate,
        "weight_decay": options.weight_decay,
    }


def make_loop_options(config: ExperimentConfig) -> LoopOptions:
    """Returns the options of `run_training` in `config.train`."""
    return LoopOptions(
        checkpoint_seconds=config.train.checkpoint_seconds,
        crop=config.train.crop,
        encoded_config=config.encoded,
    )


def make_architecture(
    config: ExperimentConfig, data: Dataset, pretrained: Model | None = None
) -> Architecture:
    """Returns the architecture to train on `data`.

    Without `model.name`, the network and its normalisation are those of `pretrained`.
    """
    options = config.model
    source = pretrained.architecture if pretrained else None
    template: Any = options if options.name else source
    if template is None:
        raise InputError("Set model.name, or name a model to fine-tune in train.start.")
    class_names = read_listed_classes(config) or choose_class_names(
        data.class_names, options.classes, source
    )
    class_count = len(class_names) if class_names else options.classes or int(data.labels.max()) + 1
    if options.classes not in (None, class_count):
        raise InputError(
            f"model.classes is {options.classes}, but the data names {class_count} classes. "
            "Pass --config.model.classes=0."
        )
    return Architecture(
        template.name,
        class_count,
        data.image_shape,
        template.mean,
        template.std,
        options.dtype,
        class_names,
    )


def make_augmentation(
    config: ExperimentConfig, image_shape: tuple[int, ...], extra: Sequence[Transform] = ()
) -> Augmentation:
    """Returns the augmentation for the config's threat and defense.

    Args:
        config: The parsed config.
        image_shape: (height, width, channels).
        extra: User-defined transforms to add to a barrage.
    """
    options = config.train
    threat = make_threat(config, linf=0, l2=0)
    defense = make_defense(config, options.k, image_shape, extra)
    if isinstance(defense, Barrage):
        defense.check_shape(image_shape)
    if isinstance(defense, Smoothing) and options.blur is not None:
        defense = dataclasses.replace(defense, blur=options.blur)
    if options.augmix and options.copies < 2:
        raise InputError("AugMix needs train.copies of at least 2. Its authors use 3.")
    return Augmentation.from_threat(
        threat,
        defense,
        margin=options.margin,
        min_rotation=options.turn,
        min_scaling=options.zoom,
        shift=check_count("train.shift", options.shift, 0, max(image_shape[:2])),
        flip=options.flip,
        copies=options.copies,
        augmix=bool(options.augmix),
    )


def _make_adversary(config: ExperimentConfig) -> Adversary | None:
    options = config.train
    if options.attack is None:
        return None
    norm, radius = get_norm_and_radius(make_threat(config))
    if not radius:
        raise InputError("train.attack needs a budget, such as --config.threat.linf=8/255.")
    return Adversary(
        attack=check_choice("train.attack", options.attack, GRADIENT_ATTACKS),
        steps=check_count("train.attack_steps", options.attack_steps, high=MAX_STEPS),
        samples=1 if config.defense == "none" else options.copies,
        ensemble=options.ensemble,
        norm=norm,
        radius=radius,
    )


def _adapt_pretrained(pretrained: Model, architecture: Architecture) -> Variables:
    """Returns `adapt_variables`, with the config's fields in its errors."""
    try:
        return adapt_variables(pretrained, architecture)
    except InputError as error:
        if error.parameter == "target":
            hint = "--config.model.name= uses the network and normalisation of train.start."
        else:
            hint = "Change train.start or the size of the images."
        raise InputError(f"{error} {hint}") from error


def _warn_about_evaluation_config(
    config: ExperimentConfig, data: Dataset, extra: Sequence[Transform]
) -> None:
    """Warns before training, and not hours later, if `certify` or `evaluate` rejects `config`."""
    l2_budgets = config.threat.l2 or ()
    l2 = l2_budgets[0] if len(l2_budgets) == 1 else 0  # Several budgets are an attack sweep.
    has_threat = bool(make_threat(config, linf=0, l2=l2).parts)
    is_certifiable = config.defense == "smoothing" and not (
        config.threat.linf or config.train.attack
    )
    command = "certify" if is_certifiable and has_threat else "evaluate"
    try:
        image_shape = (load_evaluation_data(config) if config.data.test else data).image_shape
        if command == "certify":
            make_certification_method(config, image_shape)
        else:
            make_evaluated_defenses(config, image_shape, extra)
    except InputError as error:
        message = f"Training continues, but {command} will reject this config: {error}"
        warnings.warn(message, stacklevel=3)
