"""The translation of parameter names into flags."""

import re

import pytest

from jaxrobust import InputError
from jaxrobust.cli.flag_hints import FLAG_HINTS, format_error
from jaxrobust.configs.base import make_base_config
from jaxrobust.runs.directory import flatten_fields
from tests.helpers import ROOT, run_command

PARAMETERS_WITHOUT_FLAG = {"damping"}


def test_every_raised_parameter_has_hint():
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "jaxrobust").rglob("*.py"))
    raised_parameters = set(re.findall(r'\bparameter="(\w+)"', sources))
    assert raised_parameters - PARAMETERS_WITHOUT_FLAG <= set(FLAG_HINTS)


def test_hints_name_existing_fields():
    hinted_fields = re.findall(r"--config\.([a-z_.]*[a-z])\b(?!\.[A-Z])", str(FLAG_HINTS))
    assert set(hinted_fields) <= set(dict(flatten_fields(make_base_config().to_dict())))


def test_format_error_keeps_message_without_known_parameter():
    assert format_error(InputError("Invalid.")) == "Invalid."
    assert format_error(InputError("Invalid.", parameter="unknown")) == "Invalid."


def test_command_appends_flag_to_library_error(tmp_path, capsys):
    overrides = ["--config.data.test=digits:test", "--config.threat.clip=True"]
    with pytest.raises(SystemExit):
        run_command("certify", "--config=mnist_all_four", f"--workdir={tmp_path}", *overrides)
    assert "--config.threat.clip=False" in capsys.readouterr().err
