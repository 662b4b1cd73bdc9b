"""Expands a config into the settings that one launch of `jaxrobust attack` runs."""

import dataclasses
import hashlib
import itertools
import json
import math
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrobust.attacks.options import AttackOptions
from jaxrobust.defenses import Barrage, Transform
from jaxrobust.defenses.surrogate import Surrogate
from jaxrobust.errors import InputError, check_choice
from jaxrobust.experiments.config import ExperimentConfig
from jaxrobust.experiments.config.sections import AttackConfig
from jaxrobust.experiments.factories import make_defense, make_threats
from jaxrobust.interfaces import Defense
from jaxrobust.runs import schema
from jaxrobust.runs.adversarial_images import find_stored_settings
from jaxrobust.runs.encoding import encode_defense, encode_threat
from jaxrobust.runs.loading import load_surrogates
from jaxrobust.runs.schema import Json

_MAX_SETTING_COUNT = 10_000


class SweepPoint(NamedTuple):
    """One combination of a sweep's values.

    Attributes:
        setting: Its stored form, which has the keys of `runs.rows.AttackSetting`.
        options: The validated options of `attack`.
    """

    setting: Json
    options: AttackOptions


class _DefenseVariant(NamedTuple):
    """A defense of a sweep, and the entries of the stored setting that identify it."""

    defense: Defense | None
    setting: Json


class _BarrageVariant(NamedTuple):
    """A barrage's length and excluded transforms. `alone` names its only transform, if any."""

    k: int
    without: Sequence[str]
    alone: str | None


def plan_sweep(
    config: ExperimentConfig, images: np.ndarray, extra: Sequence[Transform] = ()
) -> list[SweepPoint]:
    """Validates and returns each distinct combination of the config's values. Nothing is compiled.

    Args:
        config: The parsed config.
        images: At least the first test image, with shape (images, height, width, channels).
        extra: User-defined transforms to add to a barrage.
    """
    attack_config = config.attack
    axes: list[Sequence[Any]] = [
        _list_defenses(config, images.shape[1:], extra),
        make_threats(config),
        attack_config.steps or [None],
        attack_config.eot_samples or [None],
        attack_config.samples or [None],
    ]
    setting_count = math.prod(map(len, axes))
    if setting_count > _MAX_SETTING_COUNT:
        raise InputError(
            f"The sweep has {setting_count:,} settings; the limit is {_MAX_SETTING_COUNT:,}."
        )
    points = {}
    for variant, threat, steps, eot_samples, samples in itertools.product(*axes):
        counts = {"steps": steps, "eot_samples": eot_samples, "samples": samples}
        options = AttackOptions(
            images=images,
            threat=threat,
            defense=variant.defense,
            attacks=attack_config.names or None,
            attempts=attack_config.attempts,
            restarts=attack_config.restarts,
            targeted=attack_config.targeted,
            rule=attack_config.rule,
            alpha=config.certify.alpha,
            repeats=attack_config.repeats,
            checks=attack_config.checks,
            chunk_size=attack_config.chunk_size,
            **counts,
        )
        setting = _encode_setting(config, options, variant.setting | counts)
        serialized = json.dumps(setting, default=operator.attrgetter("trace_digest"))
        points[serialized] = SweepPoint(setting, options)
    return list(points.values())


def restore_recorded_defaults(points: Sequence[SweepPoint], workdir: Path) -> list[SweepPoint]:
    """Returns `points`, without follow-ups in each that `workdir` has started without them.

    All processes call this together.
    """
    if not any(point.options.follow_ups for point in points):
        return list(points)
    earlier_points = [
        SweepPoint(
            {key: value for key, value in setting.items() if key != "follow_ups"},
            options.remove_follow_ups(),
        )
        for setting, options in points
    ]
    is_stored = find_stored_settings(workdir, [x.setting for x in (*points, *earlier_points)])
    return [
        earlier_points[index] if is_stored[len(points) + index] and not is_stored[index] else point
        for index, point in enumerate(points)
    ]


def _encode_setting(config: ExperimentConfig, options: AttackOptions, axis_values: Json) -> Json:
    """Returns the stored form of `options`, whose defense and counts are in `axis_values`."""
    return {
        "seed": config.seed,
        "norm": "l2" if config.threat.l2 else "linf",
        "budget": options.threat.l2 or options.threat.linf,
        **axis_values,
        "default": config.attack.names is None,
        "restarts": config.attack.restarts,
        "targeted": config.attack.targeted,
        "ensemble": schema.ENSEMBLE.encode(options.ensemble),
        "repeats": options.repeat_count,
        **(_encode_searches(options) if options.searches_parameters else _encode_attacks(options)),
    }


def _encode_searches(options: AttackOptions) -> Json:
    """Returns the entries of a setting that describe searches over transformation parameters."""
    searches = options.parameter_searches
    any_search = next(iter(searches.values()))  # The stored fields are equal in all searches.
    definition = {"kind": schema.PARAMETER_SEARCH.name} | schema.PARAMETER_SEARCH.encode(any_search)
    return {
        "threat": encode_threat(options.threat),
        "attacks": {name: [search.attempts, search.samples] for name, search in searches.items()},
        "definitions": [definition],
    }


def _encode_attacks(options: AttackOptions) -> Json:
    """Returns the entries of a setting that describe attacks in pixel space."""
    attacks = options.pixel_attacks
    definitions = [schema.encode_attack(attack) for attack in attacks.values()]
    if options.fallback:
        definitions.append(schema.encode_attack(options.fallback))
    follow_ups = [
        {
            "name": name,
            "needs_gradient_failure": needs_failure,
            "attack": schema.encode_attack(attack),
        }
        for name, (attack, needs_failure) in options.follow_ups.items()
    ]
    return {
        "attacks": {name: [attack.steps, attack.samples] for name, attack in attacks.items()},
        "checks": options.checks,
        "definitions": definitions,
        **({"follow_ups": follow_ups} if follow_ups else {}),
    }


def _list_defenses(
    config: ExperimentConfig, image_shape: tuple[int, ...], extra: Sequence[Transform]
) -> list[_DefenseVariant]:
    """Returns the config's defense or, for a barrage, one for each gradient mode and variant."""
    base = make_defense(config, 0, image_shape, extra)
    if not isinstance(base, Barrage):
        return [_DefenseVariant(base, encode_defense(base, image_shape))]
    channels = image_shape[2]
    variants = _list_barrage_variants(config.attack, base, channels)
    defenses = []
    for gradient in config.attack.gradient or [""]:  # `Barrage` rejects "" and lists the modes.
        surrogates = _load_required_surrogates(config.attack, gradient)
        for k, without, alone in variants:
            included = [transform for transform in extra if alone in (None, transform.name)]
            barrage = dataclasses.replace(
                base, k=k, without=without, extra=included, gradient=gradient, surrogates=surrogates
            )
            setting = encode_defense(barrage, image_shape) | {
                "k": k,
                "alone": alone,
                "gradient": gradient,
                "surrogates": _hash_surrogates(barrage, channels) if surrogates else None,
            }
            defenses.append(_DefenseVariant(barrage, setting))
    return defenses


def _list_barrage_variants(
    config: AttackConfig, base: Barrage, channels: int
) -> list[_BarrageVariant]:
    """Returns a variant of `base` for each transform in `attack.alone`, or else each `attack.k`."""
    if not config.alone:
        return [_BarrageVariant(k, base.without, None) for k in config.k]
    available = [transform.name for transform in base.members(channels)]
    builtin = {transform.name for transform in base.members() if transform not in base.extra}
    variants = []
    for name in available if config.alone == ("all",) else config.alone:
        check_choice("attack.alone", name, available)
        variants.append(_BarrageVariant(1, [*{*base.without, *builtin - {name}}], name))
    return variants


def _load_required_surrogates(config: AttackConfig, gradient: str) -> dict[str, Surrogate]:
    """Returns the surrogates of `attack.surrogates` if the mode `gradient` uses any, else {}."""
    if gradient not in ("bpda", "combo"):
        return {}
    if config.surrogates is None:
        raise InputError(
            f"attack.gradient={gradient} needs --config.attack.surrogates=DIR, where "
            "`jaxrobust train --config=surrogates` has run. "
            "--config.attack.gradient=exact needs none."
        )
    return load_surrogates(config.surrogates)


def _hash_surrogates(barrage: Barrage, channels: int) -> str:
    """Hashes only the surrogates in use, so that training others later changes no setting."""
    digest = hashlib.sha256()
    for array in jax.tree.leaves(barrage.surrogates_in_use(channels)):
        digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()[:16]
