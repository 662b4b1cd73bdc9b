"""Orbax checkpoints of training, and the finished weights of a run directory.

The state is replicated, so process 0 writes all of it and each process reads all of it. Orbax
therefore runs within one process, and none of its barriers, which time out after 300 s, applies.
"""

import contextlib
import errno
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding
from orbax.checkpoint import v1 as ocp

from jaxrobust.errors import InputError
from jaxrobust.runs.atomic_writes import make_write_error
from jaxrobust.runs.digests import DIGEST_KEY, hash_training_settings
from jaxrobust.runs.schema import Json, Record
from jaxrobust.runtime import distributed

type CheckpointItems = dict[str, Any]  # Pytrees of arrays or of their shapes, by Orbax item name.

_UNSAFE_PATH_CHARACTERS = re.compile(r"[][*?\\]")
_TIMEOUT_MESSAGE = re.compile("DEADLINE_EXCEEDED|timed out", re.IGNORECASE)
_MISSING_FILE_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)


class CheckpointWriter:
    """Keeps the last two checkpoints in a directory. All processes call each method together."""

    def __init__(self, directory: Path, checkpointer: ocp.training.Checkpointer | None) -> None:
        self._directory = directory
        self._checkpointer: Any = checkpointer  # None except in process 0.
        self._is_verified = False

    def get_latest_step(self) -> int:
        """Returns the step of the last complete checkpoint, or 0 if there is none."""
        return distributed.run_on_primary(lambda: getattr(self._checkpointer.latest, "step", 0))

    def save(self, step: int, items: CheckpointItems, record: Record | None = None) -> None:
        """Writes replicated arrays, with a digest of the settings in `record`.

        The first call also reads them back and compares them.
        """
        metadata = {DIGEST_KEY: hash_training_settings(record)} if record else {}
        distributed.run_on_primary(lambda: self._write_checkpoint(step, items, metadata))

    def _write_checkpoint(self, step: int, items: CheckpointItems, metadata: Json) -> None:
        local_items = jax.tree.map(lambda array: array.addressable_data(0), items)
        arrays = jax.device_get(_unwrap_keys(local_items))
        try:
            self._checkpointer.save_checkpointables(step, arrays, custom_metadata=metadata)
        except (OSError, ValueError) as error:  # TensorStore reports OS errors as ValueError.
            raise make_write_error(self._directory / str(step), _describe_error(error)) from error
        if not self._is_verified:
            _verify_checkpoint(self._directory / str(step), arrays)
            self._is_verified = True


@contextlib.contextmanager
def open_checkpoints(directory: Path) -> Iterator[CheckpointWriter]:
    """Deletes incomplete checkpoints in `directory`, and yields a writer for new ones."""
    if not distributed.is_primary():
        yield CheckpointWriter(directory, None)
        return
    with _alias_unsafe_path(directory) as safe_directory:
        checkpointer = ocp.training.Checkpointer(
            safe_directory,
            context=_make_local_context(),
            preservation_policy=ocp.training.preservation_policies.LatestN(2),
            cleanup_tmp_directories=True,
        )
        yield CheckpointWriter(directory, checkpointer)
        checkpointer.close()  # After an error, this would raise it again.


def restore_replicated(
    directory: Path, step: int, shapes: CheckpointItems, sharding: Sharding
) -> CheckpointItems:
    """Returns the checkpoint `step` on every device of `sharding`. All processes call this."""
    arrays: CheckpointItems = {}
    distributed.run_on_all(lambda: arrays.update(read_checkpoint(directory, step, shapes)))

    def upload_array(array: np.ndarray, shape: jax.ShapeDtypeStruct) -> jax.Array:
        uploaded = jax.make_array_from_process_local_data(sharding, array, array.shape)
        return jax.random.wrap_key_data(uploaded, dtype=shape.dtype) if _is_key(shape) else uploaded

    return jax.tree.map(upload_array, arrays, shapes)


def read_checkpoint(directory: Path, step: int, shapes: CheckpointItems) -> CheckpointItems:
    """Returns the items of `shapes` as NumPy arrays, with PRNG keys as their raw data.

    Raises:
        OSError: If the read timed out or the system failed it. The checkpoint may be intact.
        InputError: If its files are missing or corrupt.
    """
    path = directory / str(step)
    try:
        return _load_arrays(path, jax.eval_shape(_unwrap_keys, shapes))
    except Exception as error:  # Orbax passes on whatever its storage layers raise.
        if system_error := _find_system_error(error):
            raise OSError(
                f"Cannot read {path}: {_describe_error(system_error)}. This is an error of the "
                "system, so keep the checkpoint and run the command again."
            ) from error
        raise InputError(
            f"The checkpoint {path} is corrupt: {_describe_error(error)}. "
            "Move it away and run train again to resume from the previous one."
        ) from error


def require_matching_checkpoint(path: Path, record: Record) -> None:
    """Raises InputError if a run with other settings than those of `record` wrote `path`."""
    try:
        metadata = json.loads((path / "_CHECKPOINT_METADATA").read_bytes())
    except FileNotFoundError, ValueError:  # `read_checkpoint` reports a corrupt checkpoint.
        return
    digest = (metadata.get("custom_metadata") or {}).get(DIGEST_KEY)  # Format 1 stored none.
    if digest not in (None, hash_training_settings(record)):
        raise InputError(
            f"The checkpoint {path} belongs to a run with other settings than train.json, as when "
            "one run is copied over another. Move it away and run train again."
        )


def is_training_finished(workdir: Path, record: Record) -> bool:
    """Returns whether `workdir` has the last checkpoint that its train `record` plans."""
    return (workdir / "train" / str(record["settings"]["steps"])).is_dir()


def load_final_variables(workdir: Path, record: Record, shapes: Any) -> Any:
    """Returns the trained variables as NumPy arrays, in the pytree structure of `shapes`."""
    final_step = record["settings"]["steps"]
    require_matching_checkpoint(workdir / "train" / str(final_step), record)
    return read_checkpoint(workdir / "train", final_step, {"variables": shapes})["variables"]


def _load_arrays(path: Path, shapes: CheckpointItems) -> CheckpointItems:
    targets = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), shapes)
    with _alias_unsafe_path(path) as safe_path, _make_local_context():
        arrays = ocp.load_checkpointables(safe_path, targets)
    for array, target in zip(jax.tree.leaves(arrays), jax.tree.leaves(targets), strict=True):
        if np.shape(array) != target.shape:
            raise ValueError(f"an array has shape {np.shape(array)}, expected {target.shape}")
    return arrays


def _verify_checkpoint(path: Path, expected: CheckpointItems) -> None:
    """Raises OSError unless `path` holds `expected`. Orbax can write unreadable checkpoints."""
    try:
        jax.tree.map(np.testing.assert_array_equal, _load_arrays(path, expected), expected)
    except Exception as error:
        raise OSError(
            f"Training stopped, because the new checkpoint {path} could not be read back: "
            f"{_describe_error(error)}. If this recurs, use another workdir or file system."
        ) from error


def _make_local_context() -> ocp.Context:
    """Returns a context in which Orbax does not wait for other processes."""
    context = ocp.Context()
    context.multiprocessing.primary_host = jax.process_index()
    context.multiprocessing.active_processes = {jax.process_index()}
    return context


@contextlib.contextmanager
def _alias_unsafe_path(path: Path) -> Iterator[Path]:
    """Yields `path`, or a temporary symbolic link to it if Orbax would misinterpret its name.

    Orbax puts the path into glob patterns unescaped, and TensorStore splits it at backslashes.
    """
    if not _UNSAFE_PATH_CHARACTERS.search(path.as_posix()):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="jaxrobust-") as temporary_directory:
        link = Path(temporary_directory, "link")
        link.symlink_to(path.absolute().parent, target_is_directory=True)
        yield link / path.name


def _is_key(leaf: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _unwrap_keys(items: CheckpointItems) -> CheckpointItems:
    """Replaces each PRNG key, such as that of a noisy optimizer, with its raw data."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, items)


def _get_errno(error: BaseException) -> int | None:
    match = re.search(r"os_error_code='(\d+)'", str(error))  # TensorStore's format.
    return int(match[1]) if match else getattr(error, "errno", None)


def _find_system_error(error: BaseException | None) -> BaseException | None:
    """Returns the first error in the chain of causes that does not indicate corrupt files."""
    while error is not None:
        if (
            isinstance(error, TimeoutError | MemoryError)
            or _TIMEOUT_MESSAGE.search(str(error))
            or _get_errno(error) not in (None, *_MISSING_FILE_ERRNOS)
        ):
            return error
        error = error.__cause__ or error.__context__
    return None


def _describe_error(error: BaseException) -> str:
    if code := _get_errno(error):
        return os.strerror(code)
    first_line = str(error).strip().partition("\n")[0].partition(" [source locations")[0]
    return first_line[:300].rstrip(".") or type(error).__name__
