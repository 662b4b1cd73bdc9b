import contextlib
import errno
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboardX.record_writer import RecordWriter

from jaxrobust.training.metrics import TrainingMonitor


def open_monitor(workdir, start_step, checkpoint_seconds=0.0):
    monitor = TrainingMonitor(workdir, "train", start_step, 100, checkpoint_seconds, None)
    return contextlib.closing(monitor)


def log_steps(workdir, start_step, stop_step, loss):
    with open_monitor(workdir, start_step) as monitor:
        for step in range(start_step + 1, stop_step + 1):
            monitor.record_metrics({"loss": loss})
            monitor.poll_checkpoint_due(step)


def read_losses(workdir):
    events = EventAccumulator(str((workdir / "logs").absolute())).Reload().Scalars("train/loss")
    return [(event.step, event.value) for event in events]


def test_resumed_launch_replaces_logs_after_its_checkpoint(tmp_path):
    log_steps(tmp_path, 0, 4, loss=2.0)
    log_steps(tmp_path, 2, 3, loss=1.0)
    assert read_losses(tmp_path) == [(1, 2.0), (2, 2.0), (3, 1.0)]


@pytest.mark.parametrize("name", ["run [1]", "a\\b", "ü %s *", "a:b"])
def test_logs_are_written_to_path_with_special_characters(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log_steps(Path(name), 0, 1, loss=2.0)
    assert read_losses(Path(name)) == [(1, 2.0)]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_monitor_raises_os_error_when_disk_is_full(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with open_monitor(tmp_path, 0) as monitor, monkeypatch.context() as patch:
        patch.setattr(RecordWriter, "write", raise_disk_full)
        patch.setattr(RecordWriter, "flush", raise_disk_full)
        monitor.record_metrics({f"metric_{index}": 1.0 for index in range(20)})
        with pytest.raises(OSError, match="No space"):
            monitor.poll_checkpoint_due(1)


@pytest.mark.parametrize(("checkpoint_seconds", "expected"), [(0.0, True), (3600.0, False)])
def test_checkpoint_is_due_only_after_interval(checkpoint_seconds, expected, tmp_path):
    with open_monitor(tmp_path, 0, checkpoint_seconds) as monitor:
        is_due, next_poll_step = monitor.poll_checkpoint_due(1)
    assert is_due == expected
    assert next_poll_step > 1
