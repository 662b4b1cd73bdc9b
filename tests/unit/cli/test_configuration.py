"""Configs from `--config`, overrides and records."""

import pytest

from jaxrobust import InputError
from jaxrobust.cli.configuration import resolve_config
from jaxrobust.configs import get_config
from jaxrobust.experiments.config import parse_config
from jaxrobust.runs.stages import open_stage

CONFIG_FILE = """
from ml_collections import ConfigDict

def get_config():
    return ConfigDict({"seed": 1})

def get_other_config():
    return ConfigDict({"seed": 2})

def get_mistyped_config():
    return ConfigDict({"smoothing": {"pixl": 0.5}})
"""


@pytest.fixture
def config_path(tmp_path):
    path = tmp_path / "custom.py"
    path.write_text(CONFIG_FILE)
    return path


def record_config(workdir, stage, values):
    config = get_config("photos")
    config.update_from_flattened_dict(values)
    with open_stage(workdir, stage, {}, parse_config(config).encoded):
        pass


@pytest.mark.parametrize(("suffix", "expected_seed"), [("", 1), (":get_other_config", 2)])
def test_resolve_config_calls_function_in_file(config_path, suffix, expected_seed):
    config = resolve_config("train", f"{config_path}{suffix}", "", [])
    assert config.seed == expected_seed
    assert config.train.epochs == 30


@pytest.mark.parametrize(
    ("function_name", "message"),
    [("get_mistyped_config", "pixl"), ("get_othr_config", "Did you mean get_other_config")],
)
def test_resolve_config_raises_for_invalid_file(config_path, function_name, message):
    with pytest.raises(InputError, match=message):
        resolve_config("train", f"{config_path}:{function_name}", "", [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [("0.5/255,0.1", (0.5 / 255, 0.1)), ("0.1,0.2", (0.1, 0.2)), ("8/255.", (8 / 255,))],
)
def test_budget_flag_accepts_fractions_and_lists(text, expected):
    config = resolve_config("attack", "photos", "", [f"--config.threat.linf={text}"])
    assert parse_config(config).threat.linf == expected


def test_resolve_config_prefers_record_of_same_command(tmp_path):
    record_config(tmp_path, "study", {"seed": 1})
    record_config(tmp_path, "certify", {"seed": 2, "data.test": "digits:test"})
    assert resolve_config("certify", None, str(tmp_path), []).seed == 2
    config = resolve_config("attack", None, str(tmp_path), [])
    assert config.seed == 1
    assert config.data.test == "digits:test"


def test_resolve_config_requires_flag_for_recorded_code(tmp_path):
    record_config(
        tmp_path, "study", {"model.name": "custom.py:Network", "defense": "custom.py:fog"}
    )
    overrides = ["--config.model.name=custom.py:Network", "--config.defense=custom.py:fog"]
    with pytest.raises(InputError, match=r"Python code \(defense\).* add: --config\.defense="):
        resolve_config("evaluate", None, str(tmp_path), overrides[:1])
    assert resolve_config("evaluate", None, str(tmp_path), overrides).defense == "custom.py:fog"
