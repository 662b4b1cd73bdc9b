"""launch/slurm.sh under real Slurm. with_cluster.sh says how to run these tests."""

import json
import os
import shutil
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

from jaxrobust import load_model, load_results
from tests.helpers import ROOT

LAUNCHER = ROOT / "launch/slurm.sh"
IMAGE_COUNT = 400
PRINT_GPUS = """
import os
from jaxrobust.runtime.gpu_assignment import select_local_gpus
visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",")
print(",".join([visible[index] for index in select_local_gpus(os.environ)] or visible))
"""

pytestmark = pytest.mark.skipif(
    not (shutil.which("sbatch") and os.environ.get("JAXROBUST_TEST_CLUSTER")),
    reason="Needs the temporary cluster of tests/integration/slurm/with_cluster.sh.",
)


def run_program(*arguments, **variables):
    command = list(map(str, arguments))
    return subprocess.check_output(command, env=os.environ | variables, text=True).strip()


class Job:
    """A job of launch/slurm.sh, which runs Python with `python_arguments` in place of jaxrobust."""

    def __init__(self, directory, slurm_options, python_arguments):
        self.log_path = directory / f"slurm-{time.time_ns()}.out"
        options = ["--parsable", f"--output={self.log_path}", *slurm_options]
        self.id = run_program(
            "sbatch", *options, LAUNCHER, *python_arguments, JAXROBUST=sys.executable
        )

    def get_field(self, name):
        return run_program("squeue", "-h", "--states=all", f"--job={self.id}", f"--Format={name}")

    def wait_until(self, condition, timeout=400):
        deadline = time.monotonic() + timeout
        while not condition():
            assert self.get_field("State") != "FAILED", self.log_path.read_text()
            assert time.monotonic() < deadline, self.log_path.read_text()
            time.sleep(0.1)

    def wait_for_state(self, state):
        self.wait_until(lambda: self.get_field("State") == state)

    def requeue_when(self, condition):
        """Returns once the tasks have been killed."""
        self.wait_until(condition)
        run_program("scontrol", "requeue", self.id)
        self.wait_for_state("PENDING")


def submit_command(command, workdir, overrides):
    options = [f"--config.{name}={value}" for name, value in overrides.items()]
    arguments = ["-m", "jaxrobust", command, "--config=demo", f"--workdir={workdir}", *options]
    return Job(workdir.parent, ["--ntasks=2", "--cpus-per-task=2"], arguments)


def list_checkpoint_steps(workdir):
    return [int(path.name) for path in workdir.glob("train/*") if path.name.isdecimal()]


def list_stored_ids(workdir):
    files = workdir.glob("evaluate/*.jsonl")
    return [json.loads(line)["id"] for path in files for line in path.read_text().split("\n")[:-1]]


@pytest.mark.parametrize(
    ("slurm_options", "expected"),
    [
        ("--ntasks=4 --gpus-per-node=4", ["0", "1", "2", "3"]),
        ("--ntasks=2 --gpus-per-node=4", ["0,1", "2,3"]),
        ("--ntasks=1 --gpus-per-node=4", ["0,1,2,3"]),
        ("--ntasks=2 --gpus-per-task=1", ["0", "1"]),
        ("--ntasks=2 --gpus-per-task=2", ["0,1", "2,3"]),
        ("--ntasks=2 --gpus-per-task=2 --gpu-bind=none", ["0,1", "2,3"]),
        ("--ntasks=2 --gpus-per-node=4 --gpu-bind=per_task:2", ["0,1", "2,3"]),
    ],
)
def test_each_gpu_is_assigned_to_one_task(slurm_options, expected, tmp_path):
    job = Job(tmp_path, slurm_options.split(), ["-c", PRINT_GPUS])
    job.wait_for_state("COMPLETED")
    assert sorted(job.log_path.read_text().split()) == expected


def test_requeued_runs_equal_uninterrupted_runs(small_data, tmp_path):
    # These pixel values cross a class boundary, where the rows depend on the samples.
    levels = np.linspace(60, 120, IMAGE_COUNT).astype(np.uint8)
    images = np.broadcast_to(levels[:, None, None, None], (IMAGE_COUNT, 8, 8, 1))
    test_data = tmp_path / "test.npz"
    np.savez(test_data, images=images, labels=(levels > 90).astype(int))
    overrides = {"data.train": small_data, "data.test": test_data, "data.limit": 0}
    overrides |= {"train.epochs": 100, "train.batch_size": 16, "train.checkpoint_seconds": 1}
    overrides |= {"threat.rotation": 10}
    requeued, uninterrupted = tmp_path / "requeued[1]", tmp_path / "uninterrupted"

    job = submit_command("train", requeued, overrides)
    job.requeue_when(lambda: max(list_checkpoint_steps(requeued), default=0) >= 30)
    interrupted_step = max(list_checkpoint_steps(requeued))
    job.wait_for_state("COMPLETED")
    final_step = max(list_checkpoint_steps(requeued))
    assert interrupted_step < final_step
    assert f" {interrupted_step}/{final_step} [00:00<?" in job.log_path.read_text()  # It resumed.
    submit_command("train", uninterrupted, overrides).wait_for_state("COMPLETED")
    jax.tree.map(np.testing.assert_array_equal, load_model(requeued), load_model(uninterrupted))

    job = submit_command("evaluate", requeued, overrides)
    job.requeue_when(lambda: list_stored_ids(requeued))
    interrupted_row_count = len(list_stored_ids(requeued))
    assert interrupted_row_count < IMAGE_COUNT
    job.wait_for_state("COMPLETED")
    submit_command("evaluate", uninterrupted, overrides).wait_for_state("COMPLETED")
    assert sorted(list_stored_ids(requeued)) == [*range(IMAGE_COUNT)]
    assert load_results(requeued) == load_results(uninterrupted)
    print(f"Requeued at step {interrupted_step} of {final_step}, and row {interrupted_row_count}.")
