"""A later command takes its config from the records in the run directory."""

import json
import shutil
from pathlib import Path

import pytest

from jaxrobust import InputError
from jaxrobust.cli.configuration import resolve_config
from jaxrobust.experiments.evaluating import evaluate
from tests.unit.runs.helpers import STORED_RUNS, count_stored_lines, make_threshold_config


@pytest.fixture
def evaluated_run(tmp_path):
    return shutil.copytree(STORED_RUNS / "directory", tmp_path / "run")


def test_run_resumes_after_moving_with_its_data_and_code(tmp_path):
    defense = f"{tmp_path}/old/model.py:invert_images"
    config = make_threshold_config(tmp_path / "old", defense=defense)
    expected = evaluate(config, tmp_path / "old/run")
    directory = (tmp_path / "old").rename(tmp_path / "new")
    flags = [
        f"--config.model.run={directory}/model.py:load_model",
        f"--config.defense={directory}/model.py:invert_images",
    ]
    config = resolve_config("evaluate", None, str(directory / "run"), flags)
    assert config.data.test == str(directory / "data.npz")
    assert evaluate(config, directory / "run") == expected
    assert count_stored_lines(directory) == 4


def test_attack_command_uses_config_recorded_by_evaluate(evaluated_run):
    assert resolve_config("attack", None, str(evaluated_run), []).data.grey


def test_train_command_does_not_use_config_recorded_by_evaluate(evaluated_run):
    with pytest.raises(InputError, match="needs --config"):
        resolve_config("train", None, str(evaluated_run), [])


def test_attack_command_takes_test_data_from_evaluate_if_train_recorded_none(evaluated_run):
    record = json.loads((STORED_RUNS / "smoothing/train.json").read_text())
    record["config"]["data"]["test"] = ""
    (evaluated_run / "train.json").write_text(json.dumps(record))
    config = resolve_config("attack", None, str(evaluated_run), [])
    assert (config.threat.rotation, Path(config.data.test).name) == (5, "images")
