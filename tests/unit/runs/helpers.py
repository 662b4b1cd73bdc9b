"""The stored runs of release 0.2.0, and small runs whose results are known."""

import json
import runpy
import shutil
from pathlib import Path

import flax
import jax
import numpy as np
import pytest

from jaxrobust.configs.base import make_base_config
from jaxrobust.runs.directory import read_record
from tests.helpers import FIXTURES

STORED_RUNS = FIXTURES / "release_0_2_0"
GENERATOR = runpy.run_path(str(STORED_RUNS / "make.py"))
LAUNCHES = GENERATOR["LAUNCHES"]  # Each is (workdir, function name, config changes).
LAUNCH_IDS = [f"{workdir}-{function_name}" for workdir, function_name, _ in LAUNCHES]
# The launches that the unit tests resume. The integration tests resume the others.
QUICK_LAUNCH_IDS = [
    "smoothing-train",
    "smoothing-certify",
    "smoothing-attack",
    "directory-evaluate",
]
EXPECTED_RESULTS = json.loads((STORED_RUNS / "expected.json").read_text())

_MODEL_SOURCE = """
import jax, jax.numpy as jnp, numpy as np

THRESHOLD = {threshold}

def load_model():
    return lambda x: 20 * jnp.array([1, -1]) * (THRESHOLD - x.mean((1, 2, 3)))[:, None]

def load_callback_model():
    def classify(images):
        return np.eye(2, dtype="f4")[(np.asarray(images).mean((1, 2, 3)) > THRESHOLD).astype(int)]
    return lambda x: jax.pure_callback(classify, jax.ShapeDtypeStruct((len(x), 2), "f4"), x)

def invert_images(keys, images):
    return 1 - images
"""


def make_threshold_config(directory, threshold=0.5, loader="load_model", value=0.55, **changes):
    """Returns a config for 4 images of class 1. Their l2 margin is 4 * (value - threshold).

    In `changes`, two underscores stand for a dot.
    """
    directory.mkdir(exist_ok=True)
    np.savez(directory / "data.npz", images=np.full((4, 4, 4, 1), value, "f4"), labels=[1] * 4)
    (directory / "model.py").write_text(_MODEL_SOURCE.format(threshold=threshold))
    config = make_base_config()
    config.update_from_flattened_dict(
        {"data.test": str(directory / "data.npz"), "model.run": f"{directory}/model.py:{loader}"}
        | {"defense": "none", "threat.l2": 0.05, "attack.names": "fgsm", "attack.checks": False}
        | {name.replace("__", "."): change for name, change in changes.items()}
    )
    return config


def count_stored_lines(directory):
    return sum(len(path.read_bytes().splitlines()) for path in directory.rglob("*.jsonl"))


def enter_stored_runs(tmp_path, monkeypatch):
    """Changes to a copy of the stored runs, and returns its path."""
    monkeypatch.chdir(shutil.copytree(STORED_RUNS, tmp_path / "runs"))
    return Path.cwd()


def read_computed_output(directory):
    """Returns the checkpoints and attacked images by path, and the distinct rows of each stage."""
    files = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    arrays = {
        path: contents
        for path, contents in files.items()
        if path.suffix == ".npy" or "train" in path.parts
    }
    rows = {
        (path.parent, json.dumps(json.loads(line) | {"digest": None}))
        for path, contents in files.items()
        if path.suffix == ".jsonl"
        for line in contents.splitlines()
    }
    return arrays, rows


def load_launch_config(workdir, function_name, changes):
    """Returns the launch's config, with the legacy value of each field that 0.2.0 lacked."""
    config = GENERATOR["update_config"](make_base_config(), changes)
    stage = "train" if function_name == "surrogates" else function_name
    record_path = next(Path(workdir).rglob(f"{stage}.json"))
    stored_config = json.loads(record_path.read_text())["config"]
    for section, values in read_record(record_path.parent, stage)["config"].items():
        if isinstance(values, dict):
            added_names = values.keys() - stored_config[section].keys()
            config[section].update({name: values[name] for name in added_names})
    return config


def drop_settings(rows):
    return [row | {"setting": None} for row in rows]


def assert_resumes_without_computing(directory, launch_index):
    """Repeats one of `LAUNCHES` in `directory`, the result of `enter_stored_runs`."""
    workdir, function_name, _ = LAUNCHES[launch_index]
    expected = EXPECTED_RESULTS[launch_index]
    versions = read_record(directory / "custom", "train")["versions"]
    is_upgraded = (versions["jax"], versions["flax"]) != (jax.__version__, flax.__version__)
    if workdir.startswith("custom") and is_upgraded:
        pytest.skip("Format 1 identifies user-defined code by a trace of one JAX version.")
    output_before = read_computed_output(directory)
    config = load_launch_config(*LAUNCHES[launch_index])
    for _ in range(2):  # The second launch reads what the first has upgraded.
        result = GENERATOR["launch"](workdir, function_name, config)
        if function_name == "train":
            np.testing.assert_allclose(result(GENERATOR["PROBE_IMAGES"]), expected, atol=1e-4)
        elif function_name == "surrogates":
            assert result == {
                name: pytest.approx(errors, abs=1e-5) for name, errors in expected.items()
            }
        else:
            assert drop_settings(result) == drop_settings(expected)
        assert read_computed_output(directory) == output_before
