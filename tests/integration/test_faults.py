"""Recovery from a full disk, a corrupt checkpoint and a non-finite loss."""

import contextlib
import itertools
import resource
import shutil
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jaxrobust import InputError, load_model, load_results
from jaxrobust.data.pipeline import iterate_training_batches
from jaxrobust.experiments.evaluating import evaluate
from jaxrobust.experiments.training import train
from jaxrobust.training import loop
from tests.helpers import make_small_config
from tests.unit.experiments.helpers import NEAREST_MEAN_MODEL

READ_CORRUPT_CHECKPOINT = """
import contextlib, pathlib, sys
import jax, numpy as np
from jaxrobust import InputError
from jaxrobust.cli.error_filters import install_abandoned_read_filters
from jaxrobust.runs.checkpoints import open_checkpoints, read_checkpoint
install_abandoned_read_filters()
arrays = {f"a{n}": jax.device_put(np.random.rand(300 * n * n)) for n in range(1, 31)}
directory = pathlib.Path(sys.argv[1])
items = {"variables": arrays, "optimizer": arrays}
with open_checkpoints(directory) as checkpoints:
    checkpoints.save(1, items)
print("Saved.", file=sys.stderr)
for pattern in ("ocdbt*/d/*", "d/*"):
    for path in directory.rglob(pattern):
        path.write_bytes(b"")
    for _ in range(3):
        with contextlib.suppress(InputError):
            read_checkpoint(directory, 1, items)
            sys.exit("The corrupt checkpoint was read.")
"""


@contextlib.contextmanager
def limit_file_size(max_bytes):
    """Makes a write that would pass `max_bytes` stop there and fail, as on a full disk."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


def list_checkpoint_steps(workdir):
    return sorted(int(path.name) for path in workdir.glob("train/*") if path.name.isdecimal())


def read_logged_values(workdir, tag):
    events = EventAccumulator(str(workdir / "logs")).Reload().Scalars(tag)
    return {event.step: event.value for event in events}


def make_training_config(data, checkpoint_seconds):
    """Returns a config that trains for 10 steps."""
    config = make_small_config(data, defense="none", threat__rotation=0, data__holdout=16)
    config.train.update(epochs=5, checkpoint_seconds=checkpoint_seconds, copies=1)
    return config


def iterate_batches_with_nan_from_step_5(*arguments, **options):
    batches = iterate_training_batches(*arguments, **options)
    yield from itertools.islice(batches, 4)
    yield from (batch._replace(images=batch.images * np.nan) for batch in batches)


@pytest.fixture(scope="module")
def diverged_run(small_data, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("diverged")
    with (
        mock.patch.object(loop, "iterate_training_batches", iterate_batches_with_nan_from_step_5),
        pytest.raises(InputError, match="diverged by step 5"),
    ):
        train(make_training_config(small_data, 0.0), workdir)
    return workdir


@pytest.fixture
def workdir(diverged_run, tmp_path):
    return shutil.copytree(diverged_run, tmp_path / "run")


def test_train_keeps_checkpoints_from_before_non_finite_loss(diverged_run):
    assert list_checkpoint_steps(diverged_run) == [3, 4]


def test_train_resumes_to_same_weights_after_full_disk_and_corrupt_checkpoint(
    small_data, workdir, tmp_path
):
    config = make_training_config(small_data, 0.0)
    with (
        limit_file_size(100_000),
        pytest.raises(OSError, match=r"Cannot write .*train/5.*too large"),
    ):
        train(config, workdir)
    assert list_checkpoint_steps(workdir) == [3, 4]

    for path in (workdir / "train/4").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(InputError, match=r"train/4 is corrupt.*Move it"):
        train(config, workdir)
    (workdir / "train/4").rename(tmp_path / "corrupt")

    config.train.checkpoint_seconds = 60.0
    train(config, workdir)
    expected_model = train(config, tmp_path / "uninterrupted")
    jax.tree.map(np.testing.assert_array_equal, load_model(workdir), expected_model)

    losses = read_logged_values(workdir, "train/loss")
    assert {2, 3, 4, 10} & set(losses) == {2, 3, 10}  # The corrupt step's entry is purged.
    assert np.isfinite(list(losses.values())).all()
    data = np.load(small_data)
    accuracy = np.mean(expected_model(data["images"][32:]).argmax(1) == data["labels"][32:])
    assert read_logged_values(workdir, "validation/accuracy")[10] == pytest.approx(accuracy)


def test_evaluate_resumes_after_full_disk(small_data, tmp_path):
    config = make_small_config(
        small_data, model__run=NEAREST_MEAN_MODEL, defense="none", data__limit=0
    )
    expected = evaluate(config, tmp_path / "uninterrupted")
    with limit_file_size(5_000), pytest.raises(OSError, match=r"Cannot write .*jsonl.*again"):
        evaluate(config, tmp_path / "run")
    assert 0 < len(load_results(tmp_path / "run")) < 48
    assert evaluate(config, tmp_path / "run") == expected


def test_read_checkpoint_raises_and_prints_nothing_for_corrupt_files(tmp_path):
    command = [sys.executable, "-c", READ_CORRUPT_CHECKPOINT, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert not result.stderr.partition("Saved.")[2].strip()
