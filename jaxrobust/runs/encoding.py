"""Converts threats, defenses and preprocessing to stored JSON values and back."""

from collections.abc import Mapping
from typing import Any, Literal

from jaxrobust.data.preprocessing import Preprocessing
from jaxrobust.defenses import Barrage, Smoothing
from jaxrobust.defenses.distributions import Distribution
from jaxrobust.defenses.smoothing import DISTRIBUTIONS
from jaxrobust.interfaces import Defense
from jaxrobust.runs import schema
from jaxrobust.runs.custom_code import CustomDefense, identify_transform
from jaxrobust.runs.schema import Json
from jaxrobust.threats.parametric import saturating_brightness
from jaxrobust.threats.threat import Threat

_ALWAYS_STORED_NOISES = ("pixel", "brightness")  # The others are stored only if nonzero.


def encode_threat(threat: Threat) -> Json:
    """Returns what a run stores of `threat`: its nonzero components and its options."""
    stored = {
        key: value
        for key, value in schema.THREAT.encode(threat).items()
        if value or key in schema.THREAT.legacy_values
    }
    # Where both definitions agree, store the legacy value, so that older runs still match.
    stored["clip"] = threat.clip and threat.depends_on_clip
    if threat.path:
        stored[threat.path.name] = threat.range("path")
    if threat.translation or threat.padding:
        stored["padding"] = threat.padding or "wrap"
    return stored


def decode_threat(stored: Mapping[str, Any]) -> Threat:
    """Returns the threat that `encode_threat` stored, with `clip=False` where it has no effect."""
    brightness_range = stored.get("saturating_brightness")
    path = saturating_brightness(brightness_range) if brightness_range else None
    fields = schema.THREAT.decode(schema.THREAT.legacy_values | dict(stored))
    return Threat(**fields, path=path, padding=stored.get("padding"))


def format_threat(stored: Mapping[str, Any]) -> str:
    """Returns a stored threat as "name=value, ...", with `clip` only if it affects results."""
    shows_clip = decode_threat(stored).depends_on_clip
    return ", ".join(
        f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in stored.items()
        if shows_clip or name != "clip"
    )


def encode_defense(defense: Defense | None, image_shape: tuple[int, ...] = ()) -> Json:
    """Returns the settings that determine the output of `defense`.

    Args:
        defense: A `Barrage`, a `Smoothing`, a `CustomDefense` or None.
        image_shape: (height, width, channels). Only a barrage with `extra` transforms needs it.

    Returns:
        A dict with the one key "barrage", "smoothing" or "defense", or {} for None. User-defined
        code appears as a `CodeIdentity`, which `open_stage` replaces with an id.
    """
    if defense is None:
        return {}
    if isinstance(defense, Barrage):
        return {"barrage": _encode_barrage(defense, image_shape)}
    if isinstance(defense, Smoothing):
        return {"smoothing": _encode_smoothing(defense)}
    if isinstance(defense, CustomDefense):
        return {"defense": {"name": defense.name, "code": defense.identity}}
    raise TypeError(f"A defense of type {type(defense).__name__} cannot be stored in a run.")


def get_defense_kind(
    settings: Mapping[str, Any],
) -> Literal["barrage", "smoothing", "defense"] | None:
    """Returns the key under which `settings` hold the result of `encode_defense`, if any."""
    for kind in ("barrage", "smoothing", "defense"):
        if kind in settings:
            return kind
    return None


def is_parameter_search(attack_setting: Mapping[str, Any]) -> bool:
    """Returns whether an attack searched over transformation parameters, not only over pixels."""
    return "threat" in attack_setting


def decode_smoothing(stored: Mapping[str, Any]) -> Smoothing:
    """Returns the smoothing that `encode_defense` stored under the key "smoothing"."""
    fields = schema.SMOOTHING.decode(stored)
    for name, distribution_types in DISTRIBUTIONS.items():
        if isinstance(text := fields.get(name), str):
            type_name, _, scale = text.partition(":")
            types_by_name = {cls.name: cls for cls in distribution_types}
            fields[name] = types_by_name[type_name](float(scale))
    return Smoothing(**fields)


def decode_preprocessing(about: Mapping[str, Any]) -> Preprocessing:
    """Returns the preprocessing in a record's `about`. A record without any implies the default."""
    if "crop_fraction" not in about:
        return Preprocessing()
    return Preprocessing(about["crop_fraction"], about["interpolation"], about.get("squash", False))


def _encode_barrage(barrage: Barrage, image_shape: tuple[int, ...]) -> Json:
    stored = schema.BARRAGE.encode(barrage)
    stored["extra"] = [transform.name for transform in barrage.extra]
    if barrage.extra:
        stored["code"] = {
            transform.name: identify_transform(transform, image_shape)
            for transform in barrage.extra
        }
    return stored


def _encode_smoothing(smoothing: Smoothing) -> Json:
    """Stores a default distribution as its scale, and another as "NAME:SCALE"."""
    return {
        key: f"{value.name}:{value.scale}" if isinstance(value, Distribution) else value
        for key, value in schema.SMOOTHING.encode(smoothing).items()
        if value or key in _ALWAYS_STORED_NOISES or key not in DISTRIBUTIONS
    }
