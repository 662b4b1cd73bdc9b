"""The optimizer and the training step, for any objective."""

import abc
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from jax.sharding import Mesh

from jaxrobust.data.pipeline import Batch
from jaxrobust.errors import InputError
from jaxrobust.models.model import Variables
from jaxrobust.plugins import import_callable
from jaxrobust.runs.schema import Json
from jaxrobust.runtime import sharding
from jaxrobust.runtime.compilation import apply_passes, jit_program
from jaxrobust.runtime.rng import KEY_IMPLEMENTATION, RngStream, derive_sample_key

Metrics = dict[str, jax.Array]  # One batch's "loss", and any other scalars to log.

OPTIMIZERS = ("adamw", "sgd", "sgd_cosine")
_SGD_DECAY_EPOCHS = 30


class TrainState(NamedTuple):
    """The contents of a checkpoint."""

    variables: Variables
    optimizer: optax.OptState


@dataclasses.dataclass(frozen=True)
class Trainer(abc.ABC):
    """Everything that determines the trained weights, except the data and the initial weights.

    Attributes:
        seed: The seed of the initial weights, the data order and the augmentation.
        epochs: The number of passes over the data.
        batch_size: The images in one step, over all devices.
        steps: The total number of steps, which `epochs` and the size of the data determine.
        optimizer: One of `OPTIMIZERS`, or an import reference to a function from a learning rate
            schedule to an Optax optimizer.
        learning_rate: The maximum of the schedule.
        weight_decay: The optimizer's weight decay.
    """

    seed: int
    epochs: int
    batch_size: int
    steps: int
    optimizer: str
    learning_rate: float
    weight_decay: float

    @abc.abstractmethod
    def init_variables(self, key: jax.Array) -> Variables:
        """Returns random initial variables."""

    @abc.abstractmethod
    def make_examples(self, key: jax.Array, variables: Variables, batch: Batch) -> Any:
        """Returns the input of `compute_metrics` for one device's shard of a batch.

        The result is a pytree with a row for each image. It is not differentiated.
        """

    @abc.abstractmethod
    def compute_metrics(
        self, key: jax.Array, variables: Variables, examples: Any
    ) -> tuple[Metrics, Variables]:
        """Returns the metrics, whose "loss" is minimised, and any updated batch statistics."""

    @abc.abstractmethod
    def encode_settings(self) -> Json:
        """Returns the stored settings that a resumed run must match."""

    @property
    def key(self) -> jax.Array:
        """The root key of `seed`."""
        return jax.random.key(self.seed, impl=KEY_IMPLEMENTATION)

    def make_optimizer(self) -> optax.GradientTransformation:
        """Returns the optimizer with its learning rate schedule."""
        schedule = self._make_schedule()
        if self.optimizer in ("sgd", "sgd_cosine"):
            return optax.chain(
                optax.add_decayed_weights(self.weight_decay), optax.sgd(schedule, momentum=0.9)
            )
        factory = optax.adamw if self.optimizer == "adamw" else import_callable(self.optimizer)
        if "weight_decay" in inspect.signature(factory).parameters:
            return factory(schedule, weight_decay=self.weight_decay)
        if self.weight_decay:
            raise InputError(
                f"{self.optimizer} takes no weight_decay, so weight_decay must be 0, got "
                f"{self.weight_decay:g}.",
                parameter="weight_decay",
            )
        return factory(schedule)

    def _make_schedule(self) -> optax.Schedule:
        """Returns a tenfold decay every 30 epochs for "sgd", and otherwise a cosine decay."""
        peak = self.learning_rate
        if self.optimizer == "sgd":
            decay_steps = math.ceil(_SGD_DECAY_EPOCHS * self.steps / self.epochs)
            return optax.exponential_decay(peak, decay_steps, 0.1, staircase=True)
        if self.optimizer == "sgd_cosine":
            return optax.cosine_decay_schedule(peak, self.steps)
        return optax.warmup_cosine_decay_schedule(peak / 25, peak, self.steps // 10, self.steps)

    def init_state(self, variables: Variables | None = None) -> TrainState:
        """Returns the state before the first step, with `variables` or else random weights."""
        if not variables:
            variables = self.init_variables(derive_sample_key(self.key, RngStream.INITIALIZE))
        return TrainState(variables, self.make_optimizer().init(variables["params"]))

    def make_step(self, mesh: Mesh) -> Callable[[TrainState, Batch], tuple[TrainState, Metrics]]:
        """Returns the jitted step for a batch that is sharded over `mesh`. It donates the state.

        Batch statistics span all devices, so the result does not depend on the device count.
        """
        optimizer = self.make_optimizer()

        def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
            make_examples = functools.partial(self.make_examples, self.key)
            examples = sharding.shard_over_batch(make_examples, mesh)(state.variables, batch)
            params = state.variables["params"]
            key = derive_sample_key(self.key, RngStream.DROPOUT, batch.ids[0], batch.epochs[0])

            def compute_loss(params: Variables) -> tuple[jax.Array, tuple[Metrics, Variables]]:
                variables = {**state.variables, "params": params}
                metrics, statistics = self.compute_metrics(key, variables, examples)
                return metrics["loss"], (metrics, statistics)

            compute_gradient = jax.grad(compute_loss, has_aux=True)
            if mesh.size == 1:  # The passes slice the batch, which would move data between devices.
                compute_gradient = apply_passes(compute_gradient, mesh)
            gradient, (metrics, statistics) = compute_gradient(params)
            updates, optimizer_state = optimizer.update(gradient, state.optimizer, params)
            updated = {**statistics, "params": optax.apply_updates(params, updates)}
            return TrainState({**state.variables, **updated}, optimizer_state), metrics

        replicated = sharding.make_replicated_sharding(mesh)
        return jit_program(
            train_step,
            mesh,
            in_shardings=(replicated, sharding.make_batch_sharding(mesh)),
            out_shardings=replicated,
            donate_argnums=0,
        )
