"""The command in subprocesses: resuming after a kill, and other numbers of devices."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import platformdirs
import pytest

from jaxrobust import load_model, load_results
from jaxrobust.runs.adversarial_images import load_adversarial_images
from tests.helpers import run_command

TIMEOUT_SECONDS = 300
IMAGE_COUNT = 12
CONFIG_FILE = """
from jaxrobust import configs

def get_config():
    config = configs.get_config("mnist_scaling")
    config.model.name = "mnist"
    config.data.update(holdout=0, every=4)
    config.threat.update(scaling=0.2, brightness=0.15)
    config.smoothing.update(pixel=0.12, brightness=0.15)
    config.train.update(epochs=6, batch_size=16, learning_rate=1e-3)
    config.train.update(shift=0, consistency=1.0, entropy=0.1)
    config.certify.max_draws = 2000
    return config
"""


def start_subprocess(*arguments, device_count=1):
    return subprocess.Popen(
        [sys.executable, "-m", "jaxrobust", *map(str, arguments)],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )


def run_subprocess(*arguments, device_count=1):
    process = start_subprocess(*arguments, device_count=device_count)
    output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0, output
    return output


def kill_when(process, condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition() and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.005)
    process.kill()
    output, _ = process.communicate()
    assert condition(), output


def has_rows(directory):
    return any(path.stat().st_size for path in directory.glob("*.jsonl"))


def format_overrides(section, **values):
    return [f"--config.{section}.{name}={value}" for name, value in values.items()]


@pytest.fixture(scope="module")
def config_flags(small_data, tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "custom.py"
    path.write_text(CONFIG_FILE)
    return [f"--config={path}", *format_overrides("data", train=small_data, test=small_data)]


@pytest.fixture(scope="module")
def reference_run(config_flags, tmp_path_factory):
    """A run that was trained and certified without interruption."""
    workdir = tmp_path_factory.mktemp("reference")
    run_subprocess("train", *config_flags, f"--workdir={workdir}")
    assert f"of {IMAGE_COUNT}; 95% interval" in run_subprocess("certify", f"--workdir={workdir}")
    assert len({row["forward_passes"] for row in load_results(workdir)}) > 3
    return workdir


@pytest.fixture
def scoring_flags(config_flags, reference_run):
    return [*config_flags, f"--config.model.run={reference_run}"]


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "jaxrobust", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "usage: jaxrobust" in result.stdout
    assert "jax" not in result.stderr.split()


def test_train_resumes_to_same_weights_after_kill(reference_run, config_flags, tmp_path):
    workdir_flag = f"--workdir={tmp_path}"
    process = start_subprocess(
        "train", *config_flags, workdir_flag, "--config.train.checkpoint_seconds=0"
    )
    kill_when(process, (tmp_path / "train" / "4").exists)
    assert not (tmp_path / "train" / "18").exists()
    run_subprocess("train", workdir_flag, "--config.train.checkpoint_seconds=60")
    jax.tree.map(np.testing.assert_array_equal, load_model(tmp_path), load_model(reference_run))


def test_certify_resumes_on_eight_devices_after_kill(reference_run, scoring_flags, tmp_path):
    workdir_flag = f"--workdir={tmp_path}"
    process = start_subprocess("certify", *scoring_flags, workdir_flag)
    kill_when(process, lambda: has_rows(tmp_path / "certify"))
    assert 0 < len(load_results(tmp_path)) < IMAGE_COUNT
    run_subprocess("certify", workdir_flag, "--config.certify.chunk_size=24", device_count=8)
    assert load_results(tmp_path) == load_results(reference_run)
    lines = [line for path in tmp_path.glob("certify/*") for line in path.read_text().splitlines()]
    assert len({json.loads(line)["id"] for line in lines}) == len(lines)


def test_attack_resumes_on_eight_devices_after_kill(scoring_flags, tmp_path, capsys):
    attack_flags = [
        *scoring_flags,
        *format_overrides("threat", scaling=0, brightness=0, l2=0.5),
        *format_overrides("attack", names="pgd", steps=5, samples=20, repeats=1, checks=False),
    ]
    run_command("attack", *attack_flags, f"--workdir={tmp_path / 'reference'}")
    assert "best of all" in capsys.readouterr().out
    workdir_flag = f"--workdir={tmp_path}"
    process = start_subprocess(
        "attack", *attack_flags, workdir_flag, "--config.attack.chunk_size=4"
    )
    kill_when(process, lambda: has_rows(tmp_path / "attack/1"))
    assert 0 < len(load_results(tmp_path)) < IMAGE_COUNT
    run_subprocess("attack", workdir_flag, "--config.attack.chunk_size=5", device_count=8)
    actual = load_adversarial_images(tmp_path / "attack/1")
    expected = load_adversarial_images(tmp_path / "reference/attack/1")
    np.testing.assert_array_equal(actual.ids, expected.ids)
    np.testing.assert_allclose(actual.images, expected.images, atol=2e-3)


def test_second_evaluate_reuses_compilation_and_samples(scoring_flags, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    without = "jpeg,noise,fft,resize,contrast,denoise,grey"
    arguments = ["evaluate", *scoring_flags, "--config.defense=barrage"]
    arguments += [f"--config.barrage.without={without}", "--config.evaluate.k=(0,2)"]
    assert "top-5" in run_subprocess(*arguments, f"--workdir={tmp_path / 'first'}")
    cache_directory = Path(platformdirs.user_cache_dir("jaxrobust"))
    cached_programs = set(cache_directory.glob("*-cache"))
    assert cached_programs
    run_subprocess(*arguments, f"--workdir={tmp_path / 'second'}")
    assert set(cache_directory.glob("*-cache")) == cached_programs
    assert load_results(tmp_path / "first") == load_results(tmp_path / "second")


def test_train_reports_surrogates_again_without_config(small_data, tmp_path, capsys):
    overrides = format_overrides("surrogate", transforms="mean", widths=2)
    overrides += format_overrides("data", train=small_data, holdout=8)
    run_command("train", "--config=surrogates", *overrides, f"--workdir={tmp_path}")
    first_output = capsys.readouterr().out
    assert "8 held-out images" in first_output
    run_command("train", f"--workdir={tmp_path}")
    assert capsys.readouterr().out == first_output


def test_training_step_on_eight_devices_matches_one_device(config_flags, tmp_path):
    arguments = ["train", *config_flags, "--config.model.name=resnet7_slim"]
    arguments += format_overrides("train", optimizer="sgd", shift=1, epochs=1, batch_size=48)
    weights = []
    for device_count in (1, 8):
        workdir = tmp_path / str(device_count)
        run_subprocess(*arguments, f"--workdir={workdir}", device_count=device_count)
        weights.append(jax.tree.leaves(load_model(workdir)))
    assert (
        max(abs(expected - actual).max() for expected, actual in zip(*weights, strict=True)) < 1e-4
    )
