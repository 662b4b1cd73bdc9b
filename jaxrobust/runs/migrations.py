"""Upgrades stored JSON to the current schema as it is read. No file is changed here."""

import ast
from typing import Any, cast

from jaxrobust.runs import schema
from jaxrobust.runs.schema import Json, Record

# By section, the values that a stored config implies for the fields that it lacks. A field that is
# not listed gets its current default. The section "threat" follows its schema.
_LEGACY_CONFIG: dict[str, Json] = {
    "threat": schema.THREAT.legacy_values,
}
# The default sample count of a vote with abstention in format 1. It was a fixed count, as an
# explicit `samples` still is.
_FORMAT_1_VOTE_SAMPLES = 1000


def migrate_record(stage: str, stored: Json) -> Record:
    """Returns the contents of `STAGE.json` in the current schema, except for its `format`."""
    settings = stored["settings"]
    about = stored.get("about") or {}
    if stored["format"] == 1 and stage == "train":
        settings = _migrate_training(settings)
    if stored["format"] == 1 and about.get("training"):
        about = about | {"training": _migrate_training(about["training"])}
    config = stored["config"] | {
        section: values | stored["config"].get(section, {})
        for section, values in _LEGACY_CONFIG.items()
    }
    if stored["format"] == 1 and _used_default_vote(stage, config):
        config[stage] = config[stage] | {"samples": _FORMAT_1_VOTE_SAMPLES}
    settings = add_legacy_values(settings, schema.get_settings_key(stage, settings))
    changes = {"settings": settings, "config": config, "about": add_legacy_values(about)}
    return cast(Record, stored | changes)


def migrate_attack_setting(stored: Json) -> Json:
    """Returns the contents of an attack's `setting.json` in the current schema."""
    if "definitions" in stored:
        definitions = [
            _parse_definition(definition) if isinstance(definition, str) else definition
            for definition in stored["definitions"]
        ]
        stored = stored | {"definitions": definitions}
    ensemble = stored.get("ensemble", {})
    if ensemble.get("alpha") and "max_samples" not in ensemble:
        stored = stored | {"samples": ensemble["samples"]}  # Even the default count was fixed.
    return add_legacy_values(stored)


def add_legacy_values(value: Any, key: str = "") -> Any:
    """Returns a copy of `value`, which is stored under `key`, with no legacy field missing."""
    if isinstance(value, list):
        return [add_legacy_values(item) for item in value]
    if not isinstance(value, dict):
        return value
    legacy_values = schema.get_legacy_values(key, value)
    missing = {name: item for name, item in legacy_values.items() if name not in value}
    return {name: add_legacy_values(item, name) for name, item in value.items()} | missing


def _used_default_vote(stage: str, config: Json) -> bool:
    """Returns whether the stage scored by a vote with abstention and the default sample count."""
    if stage not in ("attack", "corruptions") or config.get(stage, {}).get("samples") != 0:
        return False
    rule = config[stage].get("rule") or ("vote" if config["defense"] == "smoothing" else "mean")
    return rule == "vote" and config["defense"] not in ("barrage", "none")


def _migrate_training(settings: Json) -> Json:
    """Format 1 stored null for two options that were off, and library versions in the settings."""
    settings = {
        key: value
        for key, value in settings.items()
        if value is not None or key not in ("ensemble", "augmix")
    }
    if "network" in settings:
        settings["network"] = {"code": settings["network"]["code"]}
    return settings


def _parse_definition(text: str) -> Json:
    """Parses, and never runs, format 1's `repr` of an attack, or its "steps=N" of a search."""

    def convert_node(node: ast.expr) -> Any:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            fields = {str(keyword.arg): convert_node(keyword.value) for keyword in node.keywords}
            return {"kind": node.func.id} | fields
        value = ast.literal_eval(node)
        return list(value) if isinstance(value, tuple) else value

    source = f"{schema.PARAMETER_SEARCH.name}({text})" if text.startswith("steps=") else text
    try:
        return convert_node(ast.parse(source, mode="eval").body)
    except SyntaxError as error:
        raise ValueError(f"{text!r} is not the definition of an attack") from error
