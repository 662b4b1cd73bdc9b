"""Builds a config from `--config` or a run's record, and the `--config.FIELD` overrides."""

import runpy
from pathlib import Path

from absl import flags
from ml_collections import ConfigDict, config_flags

from jaxrobust.configs import get_config
from jaxrobust.configs.base import make_base_config
from jaxrobust.errors import InputError, format_suggestion
from jaxrobust.plugins import is_import_reference
from jaxrobust.runs.directory import (
    SCORING_STAGES,
    list_surrogate_runs,
    read_record,
    require_record,
    resolve_workdir,
)
from jaxrobust.runs.schema import Json, Record

# By command, the fields that it imports if they reference Python code.
_MODEL_FIELDS = ("model.name", "model.run")
_CODE_FIELDS = {
    "train": (*_MODEL_FIELDS, "defense", "train.optimizer"),
    "evaluate": (*_MODEL_FIELDS, "defense"),
    "certify": _MODEL_FIELDS,
    "attack": (*_MODEL_FIELDS, "defense"),
}


def resolve_config(
    command: str, source: str | None, workdir: str, overrides: list[str]
) -> ConfigDict:
    """Returns the config of a command.

    Args:
        command: The subcommand, such as "train".
        source: A shipped config's name, `FILE.py`, `FILE.py:FUNCTION`, or None for the config that
            `workdir` has recorded.
        workdir: The run directory.
        overrides: Arguments of the form `--config.FIELD=VALUE`.
    """
    if source is not None or command == "demo":
        return _apply_overrides(_load_config(source or "demo"), overrides)
    config = _apply_overrides(_read_recorded_config(command, workdir), overrides)
    _reject_recorded_code(config, command, workdir, overrides)
    return config


def _load_config(source: str) -> ConfigDict:
    """Returns a shipped config, or the result of a function in a Python file."""
    path, _, function_name = source.rpartition(":")
    if source.endswith(".py"):
        return _load_config_file(source, "get_config")
    if path.endswith(".py"):
        return _load_config_file(path, function_name)
    return get_config(source)


def _load_config_file(path: str, function_name: str) -> ConfigDict:
    definitions = runpy.run_path(str(Path(path).expanduser()))
    factory = definitions.get(function_name)
    try:
        config = factory() if callable(factory) else None
    except (AttributeError, KeyError, TypeError) as error:  # ConfigDict's errors for a bad field.
        raise InputError(f"In {path}: {_format_on_one_line(error)}") from error
    if not isinstance(config, ConfigDict):
        suggestion = "" if factory else format_suggestion(function_name, definitions)
        raise InputError(
            f"{path} must define {function_name}(), returning a ConfigDict.{suggestion}"
        )
    return _merge_with_defaults(config.to_dict(), path)


def _read_recorded_config(command: str, workdir: str) -> ConfigDict:
    records = _read_records(command, resolve_workdir(workdir))
    if not records:
        raise InputError(f"{workdir} holds no run yet, so {command} needs --config.")
    config = _merge_with_defaults(records[0]["config"], workdir)
    for record in records:
        # Training needs no test data, so only a later stage may have recorded it.
        if not config.data.test and record["config"]["data"]["test"]:
            config.data.update(record["config"]["data"])
    return config


def _read_records(command: str, workdir: Path) -> list[Record]:
    """Returns the records whose config `command` can use, in order of preference."""
    stages = [command, "train", "study"]
    if command == "evaluate":
        stages.append("corruptions")
    if command != "train":
        stages += SCORING_STAGES
    records = [record for stage in dict.fromkeys(stages) if (record := read_record(workdir, stage))]
    if not records and command == "train" and (surrogate_runs := list_surrogate_runs(workdir)):
        return [require_record(surrogate_runs[-1], "train")]
    return records


def _reject_recorded_code(
    config: ConfigDict, command: str, workdir: str, overrides: list[str]
) -> None:
    """Raises InputError if `command` would import code that only the record names."""
    overridden = {argument.lstrip("-").partition("=")[0] for argument in overrides}
    fields = [
        field
        for field in _CODE_FIELDS[command]
        if is_import_reference(config[field]) and f"config.{field}" not in overridden
    ]
    if fields:
        required_flags = " ".join(f"--config.{field}={config[field]}" for field in fields)
        raise InputError(
            f"The config in {workdir} references Python code ({', '.join(fields)}), which is not "
            f"imported automatically. If you trust it, pass your --config again, or add: "
            f"{required_flags}"
        )


def _merge_with_defaults(values: Json, origin: str) -> ConfigDict:
    """Returns the base config updated with `values`. An unknown field raises InputError."""
    config = make_base_config()
    try:
        config.update(values)
    except (KeyError, TypeError) as error:
        raise InputError(f"In the config of {origin}: {_format_on_one_line(error)}") from error
    return config


def _apply_overrides(config: ConfigDict, overrides: list[str]) -> ConfigDict:
    """Applies each `--config.FIELD=VALUE` to `config` in place, and returns `config`."""
    flag_values = flags.FlagValues()
    argv = ["jaxrobust", *overrides]
    try:
        config_flags.DEFINE_config_dict("config", config, flag_values=flag_values, sys_argv=argv)
        unexpected = flag_values(argv)[1:]
    except (KeyError, AttributeError) as error:
        raise InputError(f"The config has no such field: {_format_on_one_line(error)}") from error
    except flags.UnrecognizedFlagError as error:
        suggestion = format_suggestion(error.flagname, list(flags.FLAGS))
        raise InputError(f"There is no option --{error.flagname}.{suggestion}") from error
    except (flags.Error, TypeError) as error:
        raise InputError(_format_on_one_line(error)) from error
    if unexpected:
        raise InputError(f"Unexpected argument {unexpected[0]!r}. Write --config.FIELD=VALUE.")
    return config


def _format_on_one_line(error: Exception) -> str:
    """Returns the message of an error of ml_collections without line breaks, escapes or quotes."""
    message = str(error.args[0]).replace("\\n", " ").replace("\\", "").replace("'", "")
    return " ".join(message.split())
