"""GPU assignment, locks without flock, URLs as directories, and the thread count."""

import errno
import functools
import os
import signal
import time
from pathlib import Path
from unittest import mock

import grain
import numpy as np
import pytest

from jaxrobust import InputError, load_model, load_results
from jaxrobust.data import load_dataset
from jaxrobust.data.pipeline import iterate_training_batches
from jaxrobust.experiments.certifying import certify
from jaxrobust.experiments.reporting import report
from jaxrobust.experiments.training import train
from jaxrobust.runs import locks
from jaxrobust.runtime.gpu_assignment import select_local_gpus
from tests.helpers import make_small_config, run_command, write_image_directory

LEASE_SECONDS = 0.6


def make_slurm_environment(task_count, gpu_count, **variables):
    """Returns the environment of a node's last task, which sees `gpu_count` GPUs."""
    if gpu_count:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(gpu_count)))
    return {
        "SLURM_STEP_NODELIST": "node",
        "SLURM_GTIDS": ",".join(map(str, range(task_count))),
        "SLURM_LOCALID": str(task_count - 1),
    } | variables


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (make_slurm_environment(4, 4), [3]),
        (make_slurm_environment(2, 4), [2, 3]),
        (make_slurm_environment(1, 4), []),
        (make_slurm_environment(1, 0), []),
        (make_slurm_environment(4, 0), None),
        (make_slurm_environment(4, 1, SLURM_GPUS_PER_TASK="1"), []),
        (make_slurm_environment(2, 2, SLURM_GPUS_PER_TASK="h100:2"), []),
        (make_slurm_environment(2, 0, SLURM_GPUS_PER_TASK="2", SLURM_GPUS_ON_NODE="4"), [2, 3]),
        (make_slurm_environment(2, 2, SLURM_GPUS_ON_NODE="4"), []),
        (make_slurm_environment(2, 4, JAX_LOCAL_DEVICE_IDS="1"), None),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "1", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}, []),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, None),
    ],
)
def test_select_local_gpus_divides_visible_gpus_among_tasks(environment, expected):
    assert select_local_gpus(environment) == expected


def test_select_local_gpus_raises_for_more_tasks_than_gpus():
    with pytest.raises(InputError, match="4 tasks on this node share 2 GPUs"):
        select_local_gpus(make_slurm_environment(4, 2))


@pytest.fixture
def without_flock(monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "No flock")))
    monkeypatch.setattr(locks, "_LEASE_SECONDS", LEASE_SECONDS)


@pytest.mark.usefixtures("without_flock")
def test_lock_of_dead_process_on_other_node_expires_without_flock(tmp_path):
    on_other_node = mock.patch("socket.gethostname", return_value="other-node")
    with on_other_node, locks.acquire_stage_lock(tmp_path, "train"):
        (marker,) = (path for path in tmp_path.iterdir() if path.stat().st_size)
        contents = marker.read_text()
    assert "other-node" in contents
    for name in (".train", ".train.1", ".train.2"):
        (tmp_path / f"{name}{marker.suffix}").write_text(contents)
    with locks.acquire_stage_lock(tmp_path, "train"):
        locks.check_secondary_locks(tmp_path, "train")


@pytest.mark.usefixtures("without_flock")
def test_lock_of_running_process_excludes_others_without_flock(tmp_path):
    with locks.acquire_stage_lock(tmp_path, "train", 1), pytest.raises(InputError, match="Another"):
        locks.check_secondary_locks(tmp_path, "train")


@pytest.mark.usefixtures("without_flock")
@pytest.mark.parametrize("ignores_interrupts", [False, True])
def test_process_is_interrupted_when_it_loses_its_lease(ignores_interrupts, tmp_path, request):
    handlers = {signal.SIGINT: signal.default_int_handler}
    if ignores_interrupts:
        handlers = {signal.SIGINT: signal.SIG_IGN, signal.SIGTERM: signal.default_int_handler}
    for number, handler in handlers.items():
        request.addfinalizer(
            functools.partial(signal.signal, number, signal.signal(number, handler))
        )

    def run_without_lease():
        with locks.acquire_stage_lock(tmp_path, "train"):
            (tmp_path / ".train.lease").unlink()
            for _ in range(500):
                time.sleep(0.01)

    with pytest.warns(UserWarning, match="Lost the lock"), pytest.raises(KeyboardInterrupt):
        run_without_lease()


@pytest.mark.parametrize("url", ["gs://bucket/run", "s3://bucket/run", Path("gs://bucket/run")])
def test_url_is_rejected_as_directory(url, small_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = make_small_config(small_data)
    for function, *arguments in (
        (train, config, url),
        (certify, config, url),
        (load_model, url),
        (load_results, url),
        (report, url),
    ):
        with pytest.raises(InputError, match="is a URL"):
            function(*arguments)
    for command in ("demo", "train", "report"):
        with pytest.raises(SystemExit), mock.patch("sys.stderr") as stderr:
            run_command(command, f"--workdir={url}")
        assert "is a URL" in str(stderr.mock_calls)
    assert not os.listdir()


def test_decoding_threads_follow_cpu_set_of_process(tmp_path, monkeypatch):
    data = load_dataset(write_image_directory(tmp_path, np.zeros((2, 8, 8, 1), np.uint8), "ab"))
    monkeypatch.setattr(os, "process_cpu_count", lambda: 5)
    with mock.patch.object(grain, "ReadOptions", wraps=grain.ReadOptions) as read_options:
        next(iterate_training_batches(data, 2, seed=0))
    assert read_options.call_args.kwargs["num_threads"] == 5
