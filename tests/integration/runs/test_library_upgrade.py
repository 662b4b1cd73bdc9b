"""User-defined code keeps its identity across a JAX upgrade, and loses it when it is edited."""

import json
import shutil
from pathlib import Path

import pytest

from jaxrobust import InputError, load_model
from jaxrobust.configs.base import make_base_config
from jaxrobust.runs import code_identity, custom_code
from jaxrobust.training import objectives
from tests.unit.runs.helpers import GENERATOR, LAUNCHES, STORED_RUNS

CUSTOM_CHANGES = {stage: changes for workdir, stage, changes in LAUNCHES if workdir == "custom"}
NETWORK = CUSTOM_CHANGES["train"]["model.name"]


def launch_stage(stage):
    config = GENERATOR["update_config"](make_base_config(), CUSTOM_CHANGES[stage])
    return GENERATOR["launch"]("custom", stage, config)


def launch_all_stages():
    """Trains, and returns the rows of the scoring stages."""
    launch_stage("train")
    return launch_stage("evaluate"), launch_stage("attack")


def edit_code(old, new):
    path = Path("custom.py")
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    """The directory of a run with user-defined code, and its rows."""
    directory = tmp_path_factory.mktemp("custom")
    for name in ("custom.py", "data.npz"):
        shutil.copy(STORED_RUNS / name, directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        return directory, launch_all_stages()


@pytest.fixture(autouse=True)
def upgraded_environment(original_run, tmp_path, monkeypatch):
    """Changes to a copy of the run, and gives JAX another version and other traces."""
    versions = code_identity.get_versions() | {"jax": "99"}
    trace_function = custom_code.trace_function

    def trace_with_other_digest(*arguments):
        digest, *others = trace_function(*arguments)
        return digest[::-1], *others

    monkeypatch.setattr(code_identity, "get_versions", lambda: versions)
    for module in (custom_code, objectives):
        monkeypatch.setattr(module, "trace_function", trace_with_other_digest)
    monkeypatch.chdir(shutil.copytree(original_run[0], tmp_path / "copy"))


def test_run_resumes_after_upgrade(original_run):
    row_files = set(Path().rglob("*.jsonl"))
    assert launch_all_stages() == original_run[1]
    assert set(Path().rglob("*.jsonl")) == row_files
    entries = json.loads(Path("custom/evaluate.json").read_text())["code"]
    assert {entry["versions"]["jax"] for entry in entries} == {"99"}


def test_evaluate_raises_for_defense_edited_after_upgrade():
    edit_code("0.01 *", "0.0100001 *")
    with pytest.raises(InputError, match=r"defense\.code was"):
        launch_stage("evaluate")


def test_load_model_accepts_equivalent_network_after_upgrade():
    edit_code("nn.tanh", "jnp.tanh")
    load_model("custom", network=NETWORK)


def test_load_model_raises_for_changed_network_after_upgrade():
    edit_code("nn.tanh", "nn.softplus")
    with pytest.raises(InputError, match="no longer the network"):
        load_model("custom", network=NETWORK)
