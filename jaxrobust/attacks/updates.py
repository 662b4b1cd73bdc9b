"""Update rules, which propose the next point. Step sizes are in units of the budget."""

import dataclasses
import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxrobust.attacks.base import StepCounter, select_per_image
from jaxrobust.attacks.constraints import Constraint
from jaxrobust.attacks.estimators import Estimate
from jaxrobust.errors import InputError
from jaxrobust.validation import check_number

# The sum of a run's step sizes. Under L₂ the steps must also move the point along the sphere.
_TOTAL_STEP_LENGTH = {"linf": 2.5, "l2": 8.0}


class Update(Protocol):
    """A hashable pair of pure functions. The caller projects the points that the second proposes.

    A rule whose step size decays to zero declares `anneals = True`, since its loss plateaus
    whether or not the attack has converged.
    """

    def init(self, points: jax.Array, steps: jax.Array, /) -> Any:
        """Returns the rule's state at the starting `points`, for a run of `steps` steps."""

    def __call__(
        self,
        update_state: Any,
        points: jax.Array,
        estimate: Estimate,
        constraint: Constraint,
        step_counter: StepCounter,
        /,
    ) -> tuple[jax.Array, Any]:
        """Returns the proposed points and the rule's next state. `estimate` is at `points`."""


@dataclasses.dataclass(frozen=True)
class Ascent:
    """PGD's step: along the gradient's sign under L∞, and along its direction under L₂.

    Attributes:
        size: In units of the budget. The default is 2.5 / steps under L∞, and 8 / steps under L₂.
    """

    size: float | None = None

    def __post_init__(self) -> None:
        _check_size(self.size)

    def init(self, images: jax.Array, steps: jax.Array) -> None:
        return None

    def __call__(
        self,
        update_state: None,
        points: jax.Array,
        estimate: Estimate,
        constraint: Constraint,
        step_counter: StepCounter,
    ) -> tuple[jax.Array, None]:
        size = self.size or _TOTAL_STEP_LENGTH[constraint.norm] / step_counter.steps
        return points + size * constraint.radius * constraint.direction(estimate.gradient), None


@dataclasses.dataclass(frozen=True)
class LinearDecay:
    """TSS's step, whose size falls linearly from 1 / `divisor` of the budget to 0."""

    divisor: int = 1

    def init(self, images: jax.Array, steps: jax.Array) -> None:
        return None

    def __call__(
        self,
        update_state: None,
        points: jax.Array,
        estimate: Estimate,
        constraint: Constraint,
        step_counter: StepCounter,
    ) -> tuple[jax.Array, None]:
        remaining_fraction = 1 - step_counter.step.astype(jnp.float32) / step_counter.steps
        step = remaining_fraction * constraint.radius * constraint.direction(estimate.gradient)
        return points + step / self.divisor, None


@dataclasses.dataclass(frozen=True)
class AggMo:
    """Aggregated momentum, as Sitawarin et al. use it: the mean direction of several velocities.

    Under L∞, each entry of the gradient is first clipped to ±1/√(number of entries).

    Attributes:
        size: In units of the budget. The default is the larger of their 0.08 and `Ascent`'s
            default, or of 0.08 and 8 / steps with `decay`.
        damping: For each velocity, the factor that multiplies it at every step.
        signed: Whether the velocities accumulate the gradient's direction, and not the gradient.
        decay: Whether the size follows a cosine schedule from twice its value to 0.
    """

    size: float | None = None
    damping: tuple[float, ...] = (0.0, 0.9, 0.99)
    signed: bool = False
    decay: bool = False

    def __post_init__(self) -> None:
        _check_size(self.size)
        if not isinstance(self.damping, tuple | list) or not self.damping:
            raise InputError(f"damping must hold one or more numbers, got {self.damping!r}.")
        vars(self)["damping"] = tuple(check_number("damping", x, 0, 1) for x in self.damping)

    @property
    def anneals(self) -> bool:
        return self.decay

    def init(self, images: jax.Array, steps: jax.Array) -> list[jax.Array]:
        return [jnp.zeros_like(images) for _ in self.damping]

    def __call__(
        self,
        velocities: list[jax.Array],
        points: jax.Array,
        estimate: Estimate,
        constraint: Constraint,
        step_counter: StepCounter,
    ) -> tuple[jax.Array, list[jax.Array]]:
        gradient = constraint.direction(estimate.gradient) if self.signed else estimate.gradient
        if constraint.norm == "linf":
            limit = 1 / math.sqrt(points[0].size)
            gradient = jnp.clip(gradient, -limit, limit)
        velocities = [
            damping * velocity + gradient
            for damping, velocity in zip(self.damping, velocities, strict=True)
        ]
        total_step_length = _TOTAL_STEP_LENGTH["l2" if self.decay else constraint.norm]
        size = self.size or jnp.maximum(0.08, total_step_length / step_counter.steps)
        if self.decay:
            size *= 1 + jnp.cos(jnp.pi * step_counter.step / step_counter.steps)
        direction = sum(map(constraint.direction, velocities)) / len(velocities)
        return points + size * constraint.radius * direction, velocities


class _Iterate(NamedTuple):
    points: jax.Array
    gradient: jax.Array
    loss: jax.Array


class _ApgdState(NamedTuple):
    """The state of `Auto`. All but the last two fields have a leading image axis.

    Attributes:
        increase_count: The number of steps since the last checkpoint that increased the loss.
        checkpoint_loss: The best loss at the last checkpoint, or -inf if the size was halved there.
        checkpoint_interval: The number of steps from the last checkpoint to the next.
    """

    previous_points: jax.Array
    previous_loss: jax.Array
    best: _Iterate
    size: jax.Array
    increase_count: jax.Array
    checkpoint_loss: jax.Array
    checkpoint_interval: jax.Array
    next_checkpoint: jax.Array


@dataclasses.dataclass(frozen=True)
class Auto:
    """APGD's step (Croce and Hein, ICML 2020), which has no hyperparameters.

    The step size starts at twice the budget. At checkpoints with decreasing intervals, an image
    whose loss has stopped increasing halves its step size and returns to its best point.
    """

    anneals = True

    def init(self, images: jax.Array, steps: jax.Array) -> _ApgdState:
        zeros = jnp.zeros_like(images, shape=len(images))
        min_loss = zeros - jnp.inf
        interval = _compute_step_count(22, steps)
        return _ApgdState(
            previous_points=images,
            previous_loss=zeros + jnp.inf,
            best=_Iterate(images, jnp.zeros_like(images), min_loss),
            size=zeros + 2,
            increase_count=zeros,
            checkpoint_loss=min_loss,
            checkpoint_interval=interval,
            next_checkpoint=interval,
        )

    def __call__(
        self,
        state: _ApgdState,
        points: jax.Array,
        estimate: Estimate,
        constraint: Constraint,
        step_counter: StepCounter,
    ) -> tuple[jax.Array, _ApgdState]:
        current = _Iterate(points, estimate.gradient, estimate.loss)
        best = select_per_image(current.loss > state.best.loss, current, state.best)
        increase_count = state.increase_count + (current.loss > state.previous_loss)
        is_checkpoint = step_counter.step == state.next_checkpoint
        halves_size = is_checkpoint & (
            (increase_count <= 0.75 * state.checkpoint_interval)
            | (best.loss <= state.checkpoint_loss)
        )
        points, gradient, loss = select_per_image(halves_size, best, current)
        size = jnp.where(halves_size, state.size / 2, state.size)

        step_length = jnp.expand_dims(size, range(1, points.ndim)) * constraint.radius
        projected = constraint.project(points + step_length * constraint.direction(gradient))
        with_momentum = (
            points + 0.75 * (projected - points) + 0.25 * (points - state.previous_points)
        )

        next_interval = jnp.maximum(
            state.checkpoint_interval - _compute_step_count(3, step_counter.steps),
            _compute_step_count(6, step_counter.steps),
        )
        checkpoint_loss = jnp.where(halves_size, -jnp.inf, best.loss)
        return jnp.where(step_counter.step == 0, projected, with_momentum), _ApgdState(
            previous_points=points,
            previous_loss=loss,
            best=best,
            size=size,
            increase_count=jnp.where(is_checkpoint, 0, increase_count),
            checkpoint_loss=jnp.where(is_checkpoint, checkpoint_loss, state.checkpoint_loss),
            checkpoint_interval=jnp.where(is_checkpoint, next_interval, state.checkpoint_interval),
            next_checkpoint=state.next_checkpoint + jnp.where(is_checkpoint, next_interval, 0),
        )


def _compute_step_count(percentage: int, steps: jax.Array) -> jax.Array:
    """Returns `percentage` percent of `steps`, rounded down, but at least 1."""
    return jnp.maximum(percentage * steps // 100, 1)


def _check_size(size: float | None) -> None:
    if size is not None:
        check_number("size", size, 1e-9)
