"""Projected gradient ascent: `Attack`, and its step in pixel space and in parameter space."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrobust.attacks.base import (
    MAX_STEPS,
    Info,
    State,
    StepCounter,
    advance_state,
    make_initial_state,
)
from jaxrobust.attacks.constraints import Constraint, ParameterBox, UnclippedBall
from jaxrobust.attacks.estimators import EoT, Estimate, Estimator
from jaxrobust.attacks.losses import Loss
from jaxrobust.attacks.task import AttackStream, Task, Victim
from jaxrobust.attacks.updates import Ascent, Update
from jaxrobust.validation import check_count


@dataclasses.dataclass(frozen=True)
class Attack:
    """Gradient ascent with a loss, an estimator and an update rule. The defaults are BaRT's PGD.

    It maximises the loss within the budget and does not minimise the perturbation, so it takes
    every step.

    Attributes:
        loss: The objective.
        estimator: Estimates the objective's gradient through the defense.
        update: Proposes the next point from that estimate.
        steps: The number of steps.
        random_start: Whether to start at a random point of the ball, and not at the clean image.
    """

    loss: Loss = dataclasses.field(default_factory=Loss)
    estimator: Estimator = dataclasses.field(default_factory=EoT)
    update: Update = dataclasses.field(default_factory=Ascent)
    steps: int = 40
    random_start: bool = True

    def __post_init__(self) -> None:
        vars(self)["steps"] = check_count("steps", self.steps, high=MAX_STEPS)

    @property
    def samples(self) -> int:
        """The estimator's number of samples of each image in one step."""
        return self.estimator.samples

    def init(self, task: Task) -> State:
        """Returns the state before the first step."""
        return _make_start_state(self.update, self.random_start, task, self.steps)

    def step(self, victim: Victim, task: Task, state: State) -> tuple[State, Info]:
        """Estimates the gradient on new samples, and returns the result of `move`."""
        estimate = self.estimator(victim, task, self.loss, state.images, state.clock.step)
        return self.move(task, state, estimate)

    def move(self, task: Task, state: State, estimate: Estimate) -> tuple[State, Info]:
        """Returns the next state and the step's diagnostics, given `estimate` at `state.images`.

        This is the second half of `step`, for callers that compile the estimator separately.
        """
        return PixelStep(self.update)(task, state, estimate)

    def run(self, victim: Victim, task: Task) -> jax.Array:
        """Takes all the steps, and returns the last point as NHWC images."""
        return jax.lax.fori_loop(
            0, self.steps, lambda _, state: self.step(victim, task, state)[0], self.init(task)
        ).images


@jax.jit(static_argnums=(0, 1))
def _make_start_state(update: Update, random_start: bool, task: Task, steps: ArrayLike) -> State:
    ball = task.ball
    images = ball.sample(task.stream(AttackStream.START)) if random_start else ball.centres
    return make_initial_state(images, steps, update.init(images, jnp.int32(steps)))


class StepRule(Protocol):
    """A hashable function like `Attack.move`, which can be a branch of the compiled loop."""

    def make_state_template(self, task: Task) -> Any:
        """Returns arrays with the structure, shapes and dtypes of its `State.memory`."""

    def __call__(self, task: Task, state: State, estimate: Estimate) -> tuple[State, Info]: ...


@dataclasses.dataclass(frozen=True)
class PixelStep:
    """A step within `task.ball`, or if not `clip`, within the `UnclippedBall` of its radius."""

    update: Update
    clip: bool = True

    def make_state_template(self, task: Task) -> Any:
        return self.update.init(task.ball.centres, jnp.int32(1))

    @jax.jit(static_argnums=0)
    def __call__(self, task: Task, state: State, estimate: Estimate) -> tuple[State, Info]:
        ball = task.ball
        constraint = ball if self.clip else UnclippedBall(ball.radius, ball.centres.shape[1:])
        points = state.images if self.clip else state.images - ball.centres
        points, update_state = apply_update(
            self.update, constraint, state.memory, points, estimate, state.clock
        )
        images = points if self.clip else ball.centres + points
        return finish_ascent_step(state, estimate, images, update_state)


class ParameterState(NamedTuple):
    """The `State.memory` of a `ParameterStep`. `points` has the shape (images, axes)."""

    box: ParameterBox
    points: jax.Array
    update_state: Any


@dataclasses.dataclass(frozen=True)
class ParameterStep:
    """A step within a `ParameterBox`. `State.images` are the renderings of the current points.

    Attributes:
        update: The update rule.
        render_batch: Maps NHWC images and points, of shape (images, axes), to transformed images.
        axis_count: The number of parameters.
    """

    update: Update
    render_batch: Callable[[jax.Array, jax.Array], jax.Array]
    axis_count: int

    def init(self, task: Task, box: ParameterBox, points: jax.Array, steps: int) -> State:
        """Returns the state at `points` before the first of `steps` steps."""
        parameter_state = ParameterState(box, points, self.update.init(points, jnp.int32(steps)))
        images = self.render_batch(task.ball.centres, points)
        return make_initial_state(images, steps, parameter_state)

    def make_state_template(self, task: Task) -> ParameterState:
        bounds = jnp.zeros(self.axis_count, jnp.float32)
        points = jnp.tile(bounds, (len(task.labels), 1))
        update_state = self.update.init(points, jnp.int32(1))
        return ParameterState(ParameterBox(bounds, bounds), points, update_state)

    @jax.jit(static_argnums=0)
    def __call__(self, task: Task, state: State, estimate: Estimate) -> tuple[State, Info]:
        box, points, update_state = state.memory
        _, pull_back = jax.vjp(lambda x: self.render_batch(task.ball.centres, x), points)
        point_estimate = estimate._replace(gradient=jnp.nan_to_num(pull_back(estimate.gradient)[0]))
        points, update_state = apply_update(
            self.update, box, update_state, points, point_estimate, state.clock
        )
        images = self.render_batch(task.ball.centres, points)
        parameter_state = ParameterState(box, points, update_state)
        return finish_ascent_step(state, estimate, images, parameter_state)


def apply_update(
    update: Update,
    constraint: Constraint,
    update_state: Any,
    points: jax.Array,
    estimate: Estimate,
    step_counter: StepCounter,
) -> tuple[jax.Array, Any]:
    """Returns the feasible points after one step of `update`, and its next state.

    Every ascent takes its steps here. An update rule may propose points that are infeasible, which
    are projected, or entries that are not finite, which keep their previous value.
    """
    proposed, update_state = update(update_state, points, estimate, constraint, step_counter)
    return constraint.project(jnp.where(jnp.isfinite(proposed), proposed, points)), update_state


def finish_ascent_step(
    state: State, estimate: Estimate, images: jax.Array, rule_state: Any
) -> tuple[State, Info]:
    """Returns the state and diagnostics of a step to `images`. `estimate` is at `state.images`."""
    has_zero_gradient = ~estimate.gradient.any((1, 2, 3)) & (estimate.progress <= 0)
    next_state = advance_state(state, images, rule_state, estimate.progress)
    return next_state, Info(estimate.loss, has_zero_gradient, estimate.faults)
