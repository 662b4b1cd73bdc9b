"""Short descriptions of stored settings, which summaries and reports both show."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from jaxrobust.runs.encoding import (
    decode_smoothing,
    format_threat,
    get_defense_kind,
    is_parameter_search,
)
from jaxrobust.runs.rows import AttackSetting
from jaxrobust.runs.schema import Record


def format_attack_threat(setting: AttackSetting) -> str:
    """Returns the threat of an attack, with an L∞ budget in units of 1/255 if it is an integer."""
    if is_parameter_search(setting):
        return format_threat(setting["threat"])
    levels = round(255 * setting["budget"], 9)
    if setting["norm"] == "linf" and levels > 0 and levels.is_integer():
        return f"linf={levels:g}/255"
    return f"{setting['norm']}={setting['budget']:g}"


def format_defense(settings: Mapping[str, Any]) -> str | None:
    """Returns the name of the defense in a stage's settings, or None if there is no defense."""
    match get_defense_kind(settings):
        case "smoothing":
            return str(decode_smoothing(settings["smoothing"]))
        case "defense":
            return settings["defense"]["name"]
        case "barrage" if settings.get("alone"):
            return f"{settings['alone']} alone"
        case "barrage":
            excluded_names = ", ".join(settings["barrage"]["without"])
            return f"barrage without {excluded_names}" if excluded_names else "barrage"
        case _:
            return None


def format_denoiser(record: Record) -> str | None:
    """Returns the name of the denoiser in a stage's record, or None if there is no denoiser."""
    if not record["settings"].get("denoiser"):
        return None
    return PurePath(record["config"]["model"]["denoiser"]).name


def list_gradient_caveats(setting: AttackSetting) -> list[str]:
    """Returns a warning if a barrage was attacked with approximate gradients only.

    The default of release 0.2.0 gets one too, unless the defense is a built-in random one.
    """
    lacks_follow_ups = setting["default"] and "follow_ups" not in setting
    is_builtin_defense = "smoothing" in setting or setting.get("k")
    if lacks_follow_ups and not (is_builtin_defense or is_parameter_search(setting)):
        return [
            "This setting keeps the default attacks of release 0.2.0, which can overstate "
            "robustness. Use another workdir for the current default."
        ]
    if setting.get("gradient", "exact") == "exact" or not setting["k"] or setting["default"]:
        return []
    return [
        f"The gradient mode {setting['gradient']} alone can overstate robustness. "
        "Report the lower accuracy of this mode and the mode exact."
    ]
