"""Checkpoints under unusual paths, failed reads, and the check of the first write."""

import errno
import logging
import shutil
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

from jaxrobust import InputError
from jaxrobust.runs import checkpoints
from jaxrobust.runs.checkpoints import open_checkpoints, read_checkpoint, restore_replicated
from jaxrobust.runtime.sharding import make_global_mesh, make_replicated_sharding


@pytest.fixture
def sharding():
    return make_replicated_sharding(make_global_mesh())


@pytest.fixture
def items(sharding):
    variables = {"kernel": jnp.arange(6.0).reshape(2, 3), "bias": jnp.ones(3, jnp.bfloat16)}
    optimizer = {"count": jnp.int32(7), "key": jax.random.key(5)}
    return jax.device_put({"variables": variables, "optimizer": optimizer}, sharding)


def write_checkpoints(directory, items, steps):
    directory.mkdir(parents=True, exist_ok=True)
    with open_checkpoints(directory) as writer:
        for step in steps:
            writer.save(step, items)


def assert_restores(directory, step, items, sharding):
    actual = restore_replicated(directory, step, jax.eval_shape(lambda: items), sharding)
    assert jax.tree.structure(actual) == jax.tree.structure(items)
    for restored, expected in zip(jax.tree.leaves(actual), jax.tree.leaves(items), strict=True):
        assert restored.dtype == expected.dtype
        assert (restored == expected).all()


@pytest.mark.parametrize("name", ["run[1]", "a\\b", "**?", "50% #1 {x}: é"])
def test_checkpoints_resume_under_path_with_special_characters(name, items, sharding, tmp_path):
    directory = tmp_path / name / "train"
    write_checkpoints(directory, items, [1, 2])
    write_checkpoints(directory, items, [3])
    with open_checkpoints(directory) as writer:
        assert writer.get_latest_step() == 3
    assert sorted(path.name for path in directory.glob("[0-9]*")) == ["2", "3"]
    assert_restores(directory, 3, items, sharding)
    assert_restores((tmp_path / name).rename(tmp_path / "plain") / "train", 3, items, sharding)


def test_restore_reads_checkpoint_of_device_arrays(items, sharding, tmp_path):
    """Release 0.2.0 gave Orbax `jax.Array`s, for which it stores other metadata."""
    ocp.save_checkpointables(tmp_path / "1", items)
    assert_restores(tmp_path, 1, items, sharding)


def test_first_save_raises_if_checkpoint_is_unreadable(items, tmp_path, monkeypatch):
    save = ocp.training.Checkpointer.save_checkpointables

    def save_and_lose_data(*arguments, **options):
        save(*arguments, **options)
        shutil.rmtree(tmp_path / "1/variables/ocdbt.process_0")
        (tmp_path / "1/variables/manifest.ocdbt").unlink()

    monkeypatch.setattr(ocp.training.Checkpointer, "save_checkpointables", save_and_lose_data)
    with pytest.raises(OSError, match="could not be read back"):
        write_checkpoints(tmp_path, items, [1])


def test_read_rejects_array_of_other_shape(items, tmp_path):
    write_checkpoints(tmp_path, items, [1])
    with pytest.raises(InputError, match="shape"):
        read_checkpoint(tmp_path, 1, {"variables": items["variables"] | {"bias": np.ones(4)}})


@pytest.mark.parametrize(
    "cause",
    [
        TimeoutError(),
        jax.errors.JaxRuntimeError("DEADLINE_EXCEEDED: Barrier timed out."),
        ValueError(f"UNKNOWN: Error reading local file [os_error_code='{errno.ESTALE}']"),
        PermissionError(errno.EACCES, "Permission denied"),
        MemoryError(),
    ],
    ids=lambda error: type(error).__name__,
)
def test_read_does_not_report_system_error_as_corruption(cause, tmp_path, monkeypatch):
    def fail_load(*_):
        raise ValueError("Failed to load the checkpoint.") from cause

    monkeypatch.setattr(checkpoints.ocp, "load_checkpointables", fail_load)
    with pytest.raises(OSError, match="keep the checkpoint"):
        read_checkpoint(tmp_path, 1, {})


def test_failed_read_changes_no_global_state(tmp_path):
    def get_global_state():
        return sys.unraisablehook, [*logging.getLogger("asyncio").filters], [*warnings.filters]

    state_before = get_global_state()
    with pytest.raises(InputError, match="is corrupt"):
        read_checkpoint(tmp_path, 1, {"variables": np.ones(4)})
    assert get_global_state() == state_before
