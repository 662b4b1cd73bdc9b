"""Builds the library's threats, defenses and certification methods from a parsed config."""

import dataclasses
from collections.abc import Sequence

from jaxrobust.certification import Anchors
from jaxrobust.certification.base import CertificationMethod
from jaxrobust.certification.registry import make_method
from jaxrobust.defenses import Barrage, Smoothing, Transform
from jaxrobust.errors import InputError, check_choice
from jaxrobust.experiments.config import ExperimentConfig
from jaxrobust.interfaces import Defense
from jaxrobust.plugins import is_import_reference
from jaxrobust.runs.custom_code import CustomDefense
from jaxrobust.threats.parametric import saturating_brightness
from jaxrobust.threats.threat import Threat


def make_threat(
    config: ExperimentConfig, *, l2: float | None = None, linf: float | None = None
) -> Threat:
    """Returns the threat of `config.threat`.

    Args:
        config: The parsed config.
        l2: The ℓ₂ budget in pixel units, in place of the config's, which is then not read.
        linf: The L∞ budget, likewise.
    """
    options = config.threat
    saturating_range = options.saturating_brightness
    return Threat(
        rotation=options.rotation,
        scaling=options.scaling,
        brightness=options.brightness,
        contrast=options.contrast,
        translation=options.translation,
        blur=options.blur,
        l2=_get_single_budget("threat.l2", options.l2) if l2 is None else l2,
        linf=_get_single_budget("threat.linf", options.linf) if linf is None else linf,
        path=saturating_brightness(saturating_range) if saturating_range else None,
        padding=options.padding,
        clip=options.clip,
    )


def _get_single_budget(name: str, budgets: tuple[float, ...] | None) -> float:
    if budgets and len(budgets) > 1:
        raise InputError(
            f"{name} must be one number or fraction, got {len(budgets)} values. "
            "Only attack takes several budgets."
        )
    return budgets[0] if budgets else 0.0


def make_threats(config: ExperimentConfig) -> list[Threat]:
    """Returns a threat for each budget in `threat.l2`, or else in `threat.linf`."""
    if config.threat.l2:
        return [make_threat(config, l2=budget) for budget in config.threat.l2]
    if config.threat.linf:
        return [make_threat(config, linf=budget) for budget in config.threat.linf]
    threat = make_threat(config)
    if not threat.parts:
        raise InputError("attack needs a budget, such as --config.threat.linf=8/255.")
    return [threat]


def make_smoothing(config: ExperimentConfig) -> Smoothing:
    """Returns the smoothing of `config.smoothing`, whatever `config.defense` is."""
    options = config.smoothing
    return Smoothing(**{x.name: getattr(options, x.name) for x in dataclasses.fields(options)})


def make_barrage(
    config: ExperimentConfig, k: int | tuple[int, int], extra: Sequence[Transform] = ()
) -> Barrage:
    """Returns the barrage of `config.barrage`, of length `k`, with the transforms `extra` added."""
    options = config.barrage
    return Barrage(
        k,
        extra=extra,
        without=options.without,
        backend=options.backend,
        scale_filters=options.scale_filters,
    )


def make_defense(
    config: ExperimentConfig,
    k: int | tuple[int, int],
    image_shape: tuple[int, ...],
    extra: Sequence[Transform] = (),
) -> Defense | None:
    """Returns the defense that `config.defense` names.

    Args:
        config: The parsed config.
        k: For a barrage, its length or range of lengths.
        image_shape: (height, width, channels), on which a custom defense is fingerprinted.
        extra: For a barrage, the transforms to add.
    """
    if is_import_reference(config.defense):
        return CustomDefense.from_reference(config.defense, image_shape)
    name = check_choice("defense", config.defense, ("smoothing", "barrage", "none"))
    if name == "barrage":
        return make_barrage(config, k, extra)
    return make_smoothing(config) if name == "smoothing" else None


def make_evaluated_defenses(
    config: ExperimentConfig, image_shape: tuple[int, ...], extra: Sequence[Transform] = ()
) -> dict[int | None, Defense | None]:
    """Returns the barrage for each of `evaluate.k` in rising order, or {None: another defense}."""
    defense = make_defense(config, 0, image_shape, extra)
    if not isinstance(defense, Barrage):
        return {None: defense}
    lengths = sorted(set(config.evaluate.k))
    try:
        dataclasses.replace(defense, k=lengths[-1]).check_shape(image_shape)
    except InputError as error:
        raise InputError(f"{error} Lower --config.evaluate.k.") from error
    return {k: dataclasses.replace(defense, k=k) for k in lengths}


def make_certification_method(
    config: ExperimentConfig, image_shape: tuple[int, ...]
) -> CertificationMethod:
    """Returns the validated method of `certify` for images of (height, width, channels)."""
    if is_import_reference(config.defense):
        raise InputError(
            f"certify cannot apply defense={config.defense}: certificates need the distributions "
            "of config.smoothing. To certify the model without it, pass "
            "--config.defense=smoothing. If it is deterministic, apply it inside the classifier "
            "of --config.model.run=FILE.py:NAME."
        )
    options = config.certify
    method: str | Anchors | None = options.method
    if method == "anchors":
        anchors = config.anchors
        method = Anchors(count=anchors.count, parts=anchors.parts, batch=anchors.batch)
    threat = make_threat(config)
    smoothing = make_certified_smoothing(config)
    return make_method(threat, smoothing, options.alpha, image_shape, method, options.max_draws)


def make_certified_smoothing(config: ExperimentConfig) -> Smoothing | None:
    """Returns the smoothing that `certify` uses, or None if it enumerates translations."""
    is_enumerable = make_threat(config, linf=0).parts == ("translation",)
    if is_enumerable and config.defense == "none" and config.certify.method in (None, "enumerate"):
        return None
    return make_smoothing(config)
