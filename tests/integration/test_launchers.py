"""The cluster launchers, against mocks of sbatch, srun and gcloud."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.helpers import ROOT, read_shell_examples

TPU_COMMAND = ["launch/tpu_pod.sh", "pod", "zone", "train"]
READ_COMMAND = "for last; do :; done; command=${last#--command=}\n"
RUN_COMMAND = 'exec bash -c "$command"'

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The clusters' hosts run Linux.")


@pytest.fixture
def run_with_mocks(tmp_path):
    def run_launcher(arguments, **scripts):
        for name, text in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
            (tmp_path / name).chmod(0o755)
        variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path)}
        return subprocess.run(
            arguments, env=variables, cwd=ROOT, capture_output=True, text=True, timeout=30
        )

    return run_launcher


@pytest.mark.parametrize(("example_index", "command"), [(1, "train"), (2, "certify")])
def test_documented_launcher_passes_arguments_unchanged(example_index, command, run_with_mocks):
    line = read_shell_examples("pods.md")[example_index]
    special = ["--workdir=it's a $(run); *", "--config.threat.rotation=(-1, 2)"]
    result = run_with_mocks(
        [*line, *special],
        sbatch='while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"',
        srun='shift; exec "$@"',
        gcloud=READ_COMMAND + RUN_COMMAND,
        jaxrobust=f"exec {shlex.quote(sys.executable)} -c 'import sys; print(sys.argv[1:])' \"$@\"",
    )
    assert result.stdout.strip() == repr([*line[line.index(command) :], *special, "--distributed"])
    assert result.returncode == 0


def test_tpu_job_runs_once_when_gcloud_retries(run_with_mocks, tmp_path):
    """The first SSH session is hung up during the job, and the third begins after its end."""
    gcloud = """
setsid bash -c "$command" >/dev/null & session=$!
until [ -e ~/starts ]; do sleep 0.05; done
kill -HUP -- -$session
(sleep 0.3; touch ~/may_finish) &
bash -c "$command"; echo "second attempt: $?"
"""
    job = "echo start >>~/starts; until [ -e ~/may_finish ]; do sleep 0.05; done; echo done; exit 3"
    result = run_with_mocks(TPU_COMMAND, gcloud=READ_COMMAND + gcloud + RUN_COMMAND, jaxrobust=job)
    assert (tmp_path / "starts").read_text() == "start\n"
    assert result.stdout == "done\nsecond attempt: 3\ndone\n"
    assert result.returncode == 3


def test_printed_stop_command_ends_tpu_job(run_with_mocks):
    gcloud = """
(bash -c "$command"; echo $? >~/follower_status) &>/dev/null &
until [ -e ~/started ]; do sleep 0.05; done
"""
    job = "touch ~/started; exec sleep 60"
    result = run_with_mocks(TPU_COMMAND, gcloud=READ_COMMAND + gcloud, jaxrobust=job)
    stop_command = re.search(r"^  (gcloud .*)", result.stderr, re.MULTILINE)[1]
    wait_command = "until [ -s ~/follower_status ]; do sleep 0.05; done; cat ~/follower_status"
    result = run_with_mocks(
        ["bash", "-c", f"{stop_command} && {wait_command}"], gcloud=READ_COMMAND + RUN_COMMAND
    )
    assert result.stdout == "1\n"
