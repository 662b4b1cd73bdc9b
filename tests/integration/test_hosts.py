"""Two processes on the loopback interface, with two devices each, against a single process."""

import json
import os
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import psutil
import pytest

from jaxrobust import load_model, load_results
from jaxrobust.cli.commands import execute_command
from jaxrobust.data import load_dataset
from jaxrobust.experiments.certifying import certify
from jaxrobust.experiments.training import train
from jaxrobust.runs.adversarial_images import load_adversarial_images
from tests.helpers import ROOT, make_pod_configs, make_small_config, read_shell_examples


def start_process(*arguments, **environment):
    return subprocess.Popen(
        list(map(str, arguments)),
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        cwd=ROOT,
    )


def list_ids_by_file(directory):
    files = [path.read_text().split("\n")[:-1] for path in directory.glob("*.jsonl")]
    return [[json.loads(line)["id"] for line in lines] for lines in files]


def find_free_loopback_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture(scope="module")
def trained_run(small_data, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("trained")
    train(make_small_config(small_data), workdir)
    return workdir


def test_two_hosts_store_same_results_as_one(small_data, trained_run, tmp_path):
    single_run = tmp_path / "single"
    pod_run = tmp_path / "pod"
    cache_directory = tmp_path / "cache"
    address = find_free_loopback_address()
    worker = [sys.executable, ROOT / "tests/integration/pod_worker.py", address]
    environment = {
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "JAX_COMPILATION_CACHE_DIR": str(cache_directory),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    processes = [
        start_process(*worker, index, small_data, trained_run, pod_run, **environment)
        for index in range(2)
    ]
    try:
        expected_summaries = {
            command: execute_command(command, config, str(single_run / command))
            for command, config in make_pod_configs(small_data, trained_run).items()
        }
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    for process, output in zip(processes, outputs, strict=True):
        assert process.returncode == 0, output
        assert "All hosts must share" in output
        assert "seed was 0 and is now 1" in output

    # A cached program that spans processes could be a hit in one and a miss in another.
    assert not [*cache_directory.glob("jit_init*"), *cache_directory.glob("jit_*step*")]

    runs = (single_run, pod_run)
    weights = (jax.tree.leaves(load_model(run / "train", fold=False)) for run in runs)
    assert (
        max(abs(expected - actual).max() for expected, actual in zip(*weights, strict=True)) < 1e-5
    )
    for command in ("evaluate", "certify"):
        assert load_results(pod_run / command) == load_results(single_run / command)
        assert (pod_run / f"{command}1.txt").read_text() == expected_summaries[command]
    for directory in ("attack/attack/1", "attack/attack/2"):
        images = (load_adversarial_images(run / directory).images for run in runs)
        np.testing.assert_allclose(*images, atol=1e-5)
    for directory in ("evaluate/evaluate", "certify/certify", "attack/attack/2"):
        assert sorted(map(sorted, list_ids_by_file(pod_run / directory))) == [
            [0, 2, 4, 6],
            [1, 3, 5],
        ]


def test_one_host_resumes_launch_that_killed_host_stopped(small_data, trained_run, tmp_path):
    image_count = 480
    data = load_dataset(small_data)[np.arange(image_count) % 48]
    np.savez(tmp_path / "test.npz", images=data.images, labels=data.labels)
    changes = {
        "data.test": str(tmp_path / "test.npz"),
        "model.run": str(trained_run),
        "data.limit": 0,
    }
    arguments = [f"--config.{name}={value}" for name, value in changes.items()]
    arguments += ["--config.threat.rotation=10", f"--workdir={tmp_path}"]
    row_directory = tmp_path / "certify"
    launcher = start_process(sys.executable, *read_shell_examples("pods.md")[0][1:], *arguments)
    try:
        while launcher.poll() is None and sum(map(bool, list_ids_by_file(row_directory))) < 2:
            time.sleep(0.01)
        assert launcher.poll() is None, launcher.communicate()[0]
        hosts = psutil.Process(launcher.pid).children()
        hosts[-1].kill()
        launcher.communicate(timeout=60)
    finally:
        launcher.terminate()
    assert launcher.returncode == 1
    assert not any(host.is_running() for host in hosts)

    path = max(row_directory.iterdir())
    path.write_bytes(path.read_bytes()[:-9])
    stored_rows = load_results(tmp_path)
    assert 0 < len(stored_rows) < image_count
    config = make_small_config(small_data, **changes)
    config.data.limit = stored_rows[-1]["id"] + 3
    assert certify(config, tmp_path) == certify(config, tmp_path / "uninterrupted")
    stored_ids = [image_id for ids in list_ids_by_file(row_directory) for image_id in ids]
    assert sorted(stored_ids) == list(range(config.data.limit))
