"""Opens a stage for writing: takes its locks, and checks its settings against the record."""

import contextlib
import importlib.metadata
import json
import platform
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxrobust._version import __version__
from jaxrobust.errors import InputError, format_truncated_list
from jaxrobust.runs.atomic_writes import write_atomically, write_json
from jaxrobust.runs.code_identity import CodeRegistry
from jaxrobust.runs.digests import hash_settings, merge_image_digests
from jaxrobust.runs.directory import SCORING_STAGES, has_output, list_differences, read_record
from jaxrobust.runs.locks import acquire_stage_lock, check_secondary_locks
from jaxrobust.runs.paths import make_relative_paths
from jaxrobust.runs.results import copy_format_1_rows
from jaxrobust.runs.schema import FORMAT, Json, Record
from jaxrobust.runtime import distributed

_RECORDED_PACKAGES = (
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "orbax-checkpoint",
    "dm-pix",
    "numpy",
    "scipy",
    "pillow",
    "scikit-image",
)


class Stage(NamedTuple):
    """An open stage.

    Attributes:
        directory: Its output directory.
        record: Its record, as this launch has stored it.
        variants: The attack settings of this launch, with an id for each `CodeIdentity`.
    """

    directory: Path
    record: Record
    variants: list[Json]


@contextlib.contextmanager
def open_stage(
    workdir: Path,
    stage: str,
    settings: Json,
    config: Json,
    about: Mapping[str, Any] | None = None,
    *,
    variants: Sequence[Mapping[str, Any]] = (),
    images: Mapping[str, str] | None = None,
) -> Iterator[Stage]:
    """Locks a stage, and records or checks its settings. All processes call this together.

    Args:
        workdir: The run directory.
        stage: The name of the stage.
        settings: All that determines the output. They may change while there is no output.
        config: The config as JSON values.
        about: What reports need besides; see `schema.About`.
        variants: For `attack`, the settings that each get a numbered directory.
        images: By image id, a hash of each image that `settings` does not fully cover.

    Raises:
        InputError: If the stage has output for other settings, or another process has its lock.
    """
    directory = workdir / stage
    stored = distributed.run_on_primary(lambda: _read_record_with_output(workdir, stage))
    registry = CodeRegistry(stored)
    settings = registry.resolve_identities(settings)
    resolved_variants = [registry.resolve_identities(variant) for variant in variants]
    about = dict(about or {})
    if resolved_variants:
        about["planned"] = [hash_settings(variant) for variant in resolved_variants]
    launch_fields = {
        "config": config,
        "relative_paths": make_relative_paths(config, workdir),
        "about": about,
        "code": registry.entries,
        "images": images or {},
    }
    with contextlib.ExitStack() as stack:

        def lock_and_update_record() -> Record:
            directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(acquire_stage_lock(workdir, stage))
            check_secondary_locks(workdir, stage)
            return _update_record(workdir, stage, settings, launch_fields)

        if jax.process_count() > 1:
            stack.enter_context(distributed.disable_compilation_cache())
            _require_equal_settings(settings | about)
            _require_shared_directory(workdir)
        record = distributed.run_on_primary(lock_and_update_record)
        if not distributed.is_primary():
            stack.enter_context(acquire_stage_lock(workdir, stage, jax.process_index()))
        yield Stage(directory, record, resolved_variants)


def _read_record_with_output(workdir: Path, stage: str) -> Record | None:
    """Returns the record that this launch must match, or None if the stage has no output."""
    record = read_record(workdir, stage)
    if not has_output(workdir, stage):
        return None
    if record is None:
        raise InputError(
            f"{workdir / stage} holds output, but {stage}.json, which records its settings, is "
            "missing. Restore that file, or use another workdir.",
            parameter="workdir",
        )
    return record


def _update_record(workdir: Path, stage: str, settings: Json, launch_fields: Json) -> Record:
    """Checks `settings` against the record, and stores `launch_fields` in the current format."""
    stored = _read_record_with_output(workdir, stage)
    if stored and (differences := list_differences(stored["settings"], settings)):
        raise InputError(
            f"{workdir} holds a run of {stage} with other settings: {differences}. "
            "Restore them to resume it, or use another workdir.",
            parameter="workdir",
        )
    stored_images = stored.get("images", {}) if stored else {}
    images = merge_image_digests(stored_images, launch_fields["images"])
    if changed_ids := [key for key, digest in stored_images.items() if images[key] != digest]:
        warnings.warn(
            f"The test images with the ids {format_truncated_list(changed_ids)} have changed since "
            f"{stage} ran in {workdir}. Their stored rows no longer count.",
            stacklevel=2,
        )
    first_launch_fields = stored or {"format": FORMAT, "settings": settings, **_get_environment()}
    fields = {**first_launch_fields, **launch_fields, "format": FORMAT, "images": images}
    record = json.loads(json.dumps(fields))
    path = workdir / f"{stage}.json"
    if stored and stored["format"] == 1:
        # The record is replaced last, so that a launch that is killed here can be repeated.
        write_atomically(path.with_suffix(".format1.json"), path.read_bytes())
        if stage in SCORING_STAGES:
            copy_format_1_rows(workdir, stage, stored, record)
    if record != stored:
        write_json(path, record)
    return record


def _require_equal_settings(settings: Json) -> None:
    """Raises InputError in all processes unless all of them have the same `settings`."""
    all_settings = distributed.run_on_all(lambda: settings)
    for process_index, process_settings in enumerate(all_settings):
        if differences := list_differences(all_settings[0], process_settings):
            raise InputError(f"From the first host to host {process_index}, {differences}.")


def _require_shared_directory(workdir: Path) -> None:
    """Raises InputError in all processes unless all see a file that process 0 creates."""
    marker_path = workdir / f".{distributed.run_on_primary(lambda: uuid.uuid4().hex)}.tmp"
    distributed.run_on_all(lambda: workdir.mkdir(parents=True, exist_ok=True))
    distributed.run_on_primary(marker_path.touch)
    is_visible = distributed.run_on_all(marker_path.exists)
    distributed.run_on_primary(marker_path.unlink)
    if not all(is_visible):
        raise InputError(
            f"All hosts must share {workdir}, but host {is_visible.index(False)} has a separate "
            "directory at that path."
        )


def _get_environment() -> Json:
    versions = {"jaxrobust": __version__, "python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in _RECORDED_PACKAGES}
    return {"versions": versions, "devices": [device.device_kind for device in jax.devices()]}
