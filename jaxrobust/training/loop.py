"""The training loop, on all processes, with checkpoints and exact resume."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrobust.data import Dataset
from jaxrobust.data.pipeline import Batch, can_crop, iterate_training_batches
from jaxrobust.errors import InputError
from jaxrobust.models.model import Variables
from jaxrobust.runs import schema
from jaxrobust.runs.checkpoints import (
    open_checkpoints,
    require_matching_checkpoint,
    restore_replicated,
)
from jaxrobust.runs.schema import Json
from jaxrobust.runs.stages import open_stage
from jaxrobust.runtime import distributed, sharding
from jaxrobust.runtime.backend import get_profile
from jaxrobust.runtime.batching import ceil_div
from jaxrobust.runtime.compilation import jit_program
from jaxrobust.training.metrics import TrainingMonitor, Validate
from jaxrobust.training.trainer import Metrics, Trainer, TrainState


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoopOptions:
    """The options of `run_training` that do not depend on the objective.

    Attributes:
        checkpoint_seconds: The time between checkpoints.
        crop: Whether to take random crops of image files. Other data is never cropped.
        encoded_config: JSON values to store in the stage's record. A resumed run may change them.
    """

    checkpoint_seconds: float
    crop: bool
    encoded_config: Json


def run_training(
    trainer: Trainer,
    data: Dataset,
    workdir: Path,
    options: LoopOptions,
    *,
    initial_variables: Variables | None = None,
    extra_settings: Json | None = None,
    label: str = "train",
    validate: Validate | None = None,
) -> None:
    """Trains up to `trainer.steps`, resuming from the last checkpoint in `workdir` if it has one.

    Args:
        trainer: Defines the step.
        data: The training images.
        workdir: The run directory.
        options: The checkpoint interval, cropping and stored config.
        initial_variables: The variables at step 0, or None for random ones.
        extra_settings: Further settings that a resumed run must match, such as the fingerprint of
            `initial_variables`.
        label: The label of the progress bar.
        validate: Returns the validation metrics of a checkpoint's variables.
    """
    mesh = sharding.make_global_mesh()
    local_slice = _get_local_batch_slice(trainer.batch_size, mesh)
    crop = options.crop and can_crop(data)
    settings = trainer.encode_settings() | (extra_settings or {})
    settings |= {"data": data.compute_fingerprint(strict=False), "crop": crop or None}
    with contextlib.ExitStack() as stack:
        stage = stack.enter_context(open_stage(workdir, "train", settings, options.encoded_config))
        checkpoints = stack.enter_context(open_checkpoints(stage.directory))
        start_step = checkpoints.get_latest_step()
        distributed.run_on_primary(
            lambda: require_matching_checkpoint(stage.directory / str(start_step), stage.record)
        )
        if start_step:
            state = _restore_state(trainer, stage.directory, start_step, mesh)
        else:
            state = _init_state(trainer, initial_variables, mesh)
        if start_step == trainer.steps:
            return
        batches = iterate_training_batches(
            data, trainer.batch_size, trainer.seed, start_step, local_slice=local_slice, crop=crop
        )
        stack.callback(batches.close)
        monitor = None
        if distributed.is_primary():
            monitor = TrainingMonitor(
                workdir, label, start_step, trainer.steps, options.checkpoint_seconds, validate
            )
            stack.callback(monitor.close)
        for step, new_state in _run_steps(trainer, batches, mesh, state, start_step, monitor):
            checkpoints.save(step, schema.CHECKPOINT.encode(new_state), stage.record)


def _get_local_batch_slice(batch_size: int, mesh: Mesh) -> slice:
    """Returns the rows of a batch that this process's devices hold."""
    if batch_size % mesh.size:
        raise InputError(
            f"batch_size={batch_size} is not divisible by the {mesh.size} devices. "
            f"Use {ceil_div(batch_size, mesh.size) * mesh.size}.",
            parameter="batch_size",
        )
    shard_size = batch_size // mesh.size
    is_local = [device.process_index == jax.process_index() for device in mesh.devices]
    local_indices = np.flatnonzero(is_local)
    return slice(local_indices[0] * shard_size, (local_indices[-1] + 1) * shard_size)


def _init_state(trainer: Trainer, variables: Variables | None, mesh: Mesh) -> TrainState:
    replicated = sharding.make_replicated_sharding(mesh)
    init_state = jit_program(trainer.init_state, mesh, runs_once=True, out_shardings=replicated)
    return init_state(variables)


def _restore_state(trainer: Trainer, directory: Path, step: int, mesh: Mesh) -> TrainState:
    shapes = schema.CHECKPOINT.encode(jax.eval_shape(trainer.init_state))
    items = restore_replicated(directory, step, shapes, sharding.make_replicated_sharding(mesh))
    return TrainState(**schema.CHECKPOINT.decode(items))


def _run_steps(
    trainer: Trainer,
    batches: Iterator[Batch],
    mesh: Mesh,
    state: TrainState,
    start_step: int,
    monitor: TrainingMonitor | None,
) -> Iterator[tuple[int, TrainState]]:
    """Runs the steps after `start_step`, and yields (step, state) whenever a checkpoint is due.

    Only the primary process has a `monitor`. The others receive its decisions.
    """
    train_step = trainer.make_step(mesh)
    batch_sharding = sharding.make_batch_sharding(mesh)
    max_pending_steps = get_profile().queued_training_steps  # So that the devices are never idle.
    pending_metrics: collections.deque[Metrics] = collections.deque()
    next_poll_step = start_step + 1

    def read_metrics(step: int, remaining_count: int) -> None:
        while len(pending_metrics) > remaining_count:
            metrics = {name: float(value) for name, value in pending_metrics.popleft().items()}
            _require_finite(step, metrics["loss"])
            if monitor:
                monitor.record_metrics(metrics)

    def poll_checkpoint_due(step: int) -> tuple[bool, int]:
        return distributed.run_on_primary(lambda: monitor and monitor.poll_checkpoint_due(step))

    def notify_checkpoint_saved(step: int, variables: Variables) -> None:
        distributed.run_on_primary(
            lambda: monitor.on_checkpoint_saved(step, variables) if monitor else None
        )

    for step in range(start_step + 1, trainer.steps + 1):
        batch = jax.make_array_from_process_local_data(batch_sharding, next(batches))
        state, metrics = train_step(state, batch)
        pending_metrics.append(jax.copy_to_host_async(metrics))
        is_last = step == trainer.steps
        read_metrics(step, remaining_count=0 if is_last else max_pending_steps)
        if step < next_poll_step and not is_last:
            continue
        is_due, next_poll_step = poll_checkpoint_due(step)
        if is_due or is_last:
            read_metrics(step, remaining_count=0)
            _require_finite(step, state.variables)
            yield step, state
            notify_checkpoint_saved(step, state.variables)


def _require_finite(step: int, values: object) -> None:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(jax.device_get(values))):
        raise InputError(
            f"Training diverged by step {step}; any earlier checkpoint is kept. "
            "Restart in another workdir, with a lower learning_rate.",
            parameter="learning_rate",
        )
