"""The `(init, step)` protocol that every attack in pixel space implements."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrobust.attacks.task import Task, Victim

MAX_STEPS = 1_000_000


class StepCounter(NamedTuple):
    """The number of steps taken so far, and the total number to take. Both are int32 scalars."""

    step: jax.Array
    steps: jax.Array


class State(NamedTuple):
    """The input of an attack's next step.

    Attributes:
        images: The current point, NHWC. After the last step, it is the attack's result.
        best: The point of greatest `progress` among the earlier ones. With a random defense, that
            maximum is often sampling noise, so `attack` then ignores it.
        progress: As in `Estimate`, for `best`, with shape (images,).
        memory: Any other state of the attack, as a pytree of arrays. For an `Attack`, it is the
            state of the update rule.
        clock: The step counter.
    """

    images: jax.Array
    best: jax.Array
    progress: jax.Array
    memory: Any
    clock: StepCounter


class Info(NamedTuple):
    """The diagnostics of one step, at the point before it. Each has the shape (images,).

    An attack that uses no gradient sets only `loss`.

    Attributes:
        loss: The objective that the attack maximises.
        stuck: Whether the gradient was all zero before the attack had succeeded.
        faults: The fraction of samples whose gradient was not finite.
    """

    loss: jax.Array
    stuck: jax.Array | bool = False
    faults: jax.Array | float = 0.0


@runtime_checkable
class AttackMethod(Protocol):
    """An attack in pixel space: a frozen dataclass with two pure functions that JAX can trace.

    `Attack` implements it by gradient ascent. A random search or a minimum-norm attack implements
    it directly, with `make_initial_state` and `advance_state`. `attack` compiles the functions,
    shards the images over the devices, and runs the restarts.

    An implementation must treat the images of a task independently, and derive all randomness from
    `Task.stream`. It need not stay within the budget: `attack` projects any result that exceeds it.
    """

    @property
    def steps(self) -> int:
        """The number of steps. It must be a dataclass field, which `attack(steps=)` replaces."""

    @property
    def samples(self) -> int:
        """The number of copies of each image that one step passes through the model."""

    def init(self, task: Task) -> State:
        """Returns the state before the first step."""

    def step(self, victim: Victim, task: Task, state: State) -> tuple[State, Info]:
        """Returns the next state, with the same shapes and dtypes, and the step's diagnostics."""


@jax.jit
def make_initial_state(images: jax.Array, steps: ArrayLike, attack_state: Any = None) -> State:
    """Returns the state before the first step.

    Args:
        images: The starting point, NHWC.
        steps: The total number of steps.
        attack_state: The initial `State.memory`.
    """
    progress = jnp.full_like(images, -jnp.inf, jnp.float32, shape=len(images))
    step_counter = StepCounter(jnp.int32(0), jnp.int32(steps))
    return State(images, images, progress, attack_state, step_counter)


def advance_state(
    state: State, images: jax.Array, attack_state: Any = None, progress: jax.Array | None = None
) -> State:
    """Returns the state after one step from `state`, with the step counter incremented.

    Args:
        state: The state before the step.
        images: The new point, NHWC.
        attack_state: The new `State.memory`.
        progress: `Task.compute_progress` at `state.images`, to update `State.best`.
    """
    best = state.best, state.progress
    if progress is not None:
        best = select_per_image(progress > state.progress, (state.images, progress), best)
    return State(images, *best, attack_state, state.clock._replace(step=state.clock.step + 1))


def select_per_image[Tree](condition: jax.Array, if_true: Tree, if_false: Tree) -> Tree:
    """Returns `if_true` for the images where `condition` holds, and `if_false` for the others."""
    return jax.tree.map(lambda x, y: jnp.where(condition, x.T, y.T).T, if_true, if_false)
