"""The primary process's progress bar, TensorBoard logs, validation and checkpoint timer."""

import collections
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
from tensorboardX import SummaryWriter
from tqdm.auto import tqdm

from jaxrobust.models.model import Variables

Validate = Callable[[Variables], Mapping[str, float]]  # Variables on the host -> metrics by name.

_MAX_POLL_SECONDS = 3.0
_POLLS_PER_CHECKPOINT = 10
_FLUSH_SECONDS = 1
_MIN_AVERAGE_WEIGHT = 0.02  # Of one step, in the moving average of a metric.
_TRAINING_TO_VALIDATION_TIME_RATIO = 20


class TrainingMonitor:
    """Reports the progress of one launch, and decides when it saves a checkpoint.

    Args:
        workdir: The run directory. The TensorBoard logs go to its subdirectory "logs".
        label: The label of the progress bar.
        start_step: The number of steps that earlier launches saved. TensorBoard discards whatever
            they logged for later steps.
        total_steps: The number of steps at which training ends.
        checkpoint_seconds: The time between checkpoints.
        validate: Returns the validation metrics of a checkpoint, or None for no validation.
    """

    def __init__(
        self,
        workdir: Path,
        label: str,
        start_step: int,
        total_steps: int,
        checkpoint_seconds: float,
        validate: Validate | None,
    ) -> None:
        self._start_step = start_step
        self._total_steps = total_steps
        self._checkpoint_seconds = checkpoint_seconds
        self._validate = validate
        self._writer = SummaryWriter(
            str((workdir / "logs").absolute()),  # It takes a prefix such as "s3:" for a URL scheme.
            purge_step=start_step + 1,
            # Unbounded. A write error ends the writer's thread, and a full queue would then block.
            max_queue=0,
            flush_secs=_FLUSH_SECONDS,
            # TensorBoard reads the files in the order of their names, which hold integer seconds.
            filename_suffix=f".{time.time_ns()}",
        )
        self._progress_bar = tqdm(
            desc=label, unit="step", initial=start_step, total=total_steps, smoothing=0.05
        )
        self._start_time = time.monotonic()
        self._last_checkpoint_time = self._start_time
        self._next_validation_time = self._start_time
        self._step_count = 0
        self._moving_averages = collections.defaultdict[str, float](float)
        self._validation_metrics: dict[str, float] = {}

    def record_metrics(self, metrics: Mapping[str, float]) -> None:
        """Adds one step's `metrics` to the moving averages, and advances the progress bar."""
        self._step_count += 1
        weight = max(1 / self._step_count, _MIN_AVERAGE_WEIGHT)
        for name, value in metrics.items():
            self._moving_averages[name] += weight * (value - self._moving_averages[name])
        postfix = self._moving_averages | self._validation_metrics
        self._progress_bar.set_postfix(postfix, refresh=False)
        self._progress_bar.update()

    def poll_checkpoint_due(self, step: int) -> tuple[bool, int]:
        """Logs the averages; returns whether a checkpoint is due, and the step of the next poll."""
        now = time.monotonic()
        self._log_scalars(step, "train", self._moving_averages)
        steps_per_second = (step - self._start_step) / max(now - self._start_time, 1e-3)
        poll_seconds = min(self._checkpoint_seconds / _POLLS_PER_CHECKPOINT, _MAX_POLL_SECONDS)
        next_poll_step = step + max(int(steps_per_second * poll_seconds), 1)
        return now >= self._last_checkpoint_time + self._checkpoint_seconds, next_poll_step

    def on_checkpoint_saved(self, step: int, variables: Variables) -> None:
        """Restarts the timer. Validates the final checkpoint, and others within 5% of the time."""
        now = time.monotonic()
        if self._validate and (step == self._total_steps or now >= self._next_validation_time):
            metrics = self._validate(jax.device_get(variables))
            self._log_scalars(step, "validation", metrics)
            self._validation_metrics = {f"validation_{name}": x for name, x in metrics.items()}
            self._progress_bar.set_postfix(self._moving_averages | self._validation_metrics)
            duration = time.monotonic() - now
            self._next_validation_time = now + _TRAINING_TO_VALIDATION_TIME_RATIO * duration
        self._last_checkpoint_time = time.monotonic()

    def close(self) -> None:
        """Closes the progress bar, and writes the remaining logs."""
        self._progress_bar.close()
        self._writer.close()

    def _log_scalars(self, step: int, group: str, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(f"{group}/{name}", value, step)
        self._writer.flush()  # Raises the OSError of a full disk, which the writer's thread cannot.
