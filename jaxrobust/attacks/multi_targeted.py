"""Ascent on the margins of single target classes, which a linearisation of the model ranks."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxrobust.attacks.base import (
    MAX_STEPS,
    Info,
    State,
    advance_state,
    make_initial_state,
    select_per_image,
)
from jaxrobust.attacks.constraints import Ball
from jaxrobust.attacks.estimators import translate_autodiff_errors
from jaxrobust.attacks.straight_through import with_straight_through
from jaxrobust.attacks.task import AttackStream, Task, Victim
from jaxrobust.defenses.bpda import bpda
from jaxrobust.errors import check_choice
from jaxrobust.runtime.cpu_convolutions import with_fast_convolutions
from jaxrobust.validation import check_count

_PIXEL_AXES = (1, 2, 3)
_OVERSIZED_STEP = 1e4  # In units of the budget. Its projection maximises a linear function.


@dataclasses.dataclass(frozen=True)
class MultiTargeted:
    """Maximises z_j − z_y for several target classes j, after Gowal et al. (2019).

    The first step takes one backward pass for each target at the clean image, and ranks the targets
    by the maximum of the linearised margin within the budget. It moves to the best maximiser,
    which is the exact optimum of a linear model. The other steps are split among the best targets.
    In a targeted task, each of those ascents maximises the target's margin instead.

    It returns the best point that it evaluated, with one sample of the defense for each. That
    suits only a deterministic defense.

    Attributes:
        steps: The total number of steps.
        target_count: The maximum number of classes to rank: those with the largest clean logits.
        ascent_count: The number of ascents. If there are fewer targets, they repeat.
        gradient: "straight_through" gives every rounding the derivative 1, and "identity" also
            replaces the defense's Jacobian by the identity. None uses the gradient as it is.
    """

    steps: int = 100
    _: dataclasses.KW_ONLY
    target_count: int = 100
    ascent_count: int = 3
    gradient: str | None = None
    samples = 1

    def __post_init__(self) -> None:
        for name in ("steps", "target_count", "ascent_count"):
            vars(self)[name] = check_count(name, getattr(self, name), high=MAX_STEPS)
        if self.gradient is not None:
            check_choice("gradient", self.gradient, ("straight_through", "identity"))

    def init(self, task: Task) -> State:
        """Returns the first state. `State.memory` is the target of each image and ascent."""
        targets = jnp.repeat(task.labels[:, None], self.ascent_count, 1).astype(jnp.int32)
        return make_initial_state(task.ball.centres, self.steps, targets)

    @translate_autodiff_errors()
    @with_fast_convolutions
    def step(self, victim: Victim, task: Task, state: State) -> tuple[State, Info]:
        """Ranks the targets at step 0, and takes one step of an ascent at any other."""
        ball, step = task.ball, state.clock.step
        is_ranking = step == 0
        ascent_steps = max((self.steps - 1) // self.ascent_count, 1)
        ascent_index = jnp.clip((step - 1) // ascent_steps, 0, self.ascent_count - 1)
        ascent_step = step - 1 - ascent_index * ascent_steps

        compute_logits = self._make_logit_function(victim, task.stream(AttackStream.DEFENSE, step))
        logits, pull_back = jax.vjp(compute_logits, state.images)
        is_label = jnp.arange(logits.shape[1]) == task.labels[:, None]
        target_count = 1 if task.targeted else min(self.target_count, logits.shape[1] - 1)
        targets = jax.lax.top_k(jnp.where(is_label, -jnp.inf, logits), target_count)[1]
        if not task.targeted:
            targets = jnp.where(is_ranking, targets, state.memory[:, ascent_index, None])
        # Both kinds of step use this call, so that the backward pass is compiled once.
        maxima, gradient, is_finite = _linearize_margins(
            task, logits, pull_back, targets, jnp.where(is_ranking, target_count, 1)
        )
        ranking = jnp.argsort(-maxima, axis=1)[:, jnp.arange(self.ascent_count) % target_count]
        ranked_targets = jnp.where(
            is_ranking, jnp.take_along_axis(targets, ranking, 1), state.memory
        )

        cosine_size = (1 + jnp.cos(jnp.pi * ascent_step / (ascent_steps + 1))) / 2
        size = jnp.where(is_ranking, _OVERSIZED_STEP, cosine_size).astype(jnp.float32)
        images = ball.project(state.images + size * ball.radius * ball.direction(gradient))
        starts_ascent = (ascent_step == ascent_steps - 1) & (ascent_index < self.ascent_count - 1)
        images = jnp.where(
            starts_ascent, ball.sample(task.stream(AttackStream.START, step)), images
        )

        progress = task.compute_progress(logits)
        state = advance_state(state, images, ranked_targets, progress)
        is_last = (step == self.steps - 1) & ~is_ranking
        state = state._replace(images=jnp.where(is_last, state.best, images))
        has_zero_gradient = ~gradient.any(_PIXEL_AXES) & (progress <= 0)
        return state, Info(state.progress, has_zero_gradient, (~is_finite).astype(jnp.float32))

    def _make_logit_function(
        self, victim: Victim, keys: jax.Array
    ) -> Callable[[jax.Array], jax.Array]:
        if self.gradient == "identity" and victim.defense is not None:
            victim = dataclasses.replace(victim, defense=bpda(victim.defense))

        def compute_logits(images: jax.Array) -> jax.Array:
            return victim.compute_logits(keys, images).astype(jnp.float32)

        return with_straight_through(compute_logits) if self.gradient else compute_logits


def _linearize_margins(
    task: Task, logits: jax.Array, pull_back: Callable, targets: jax.Array, column_count: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Takes a backward pass for each of the first `column_count` columns of `targets`.

    Args:
        task: The budget and the labels.
        logits: With shape (images, classes).
        pull_back: The vector-Jacobian product at the images that gave `logits`.
        targets: Classes, with shape (images, targets).
        column_count: A traced count.

    Returns:
        Each target's margin plus its maximum linear gain, with the shape of `targets`; the NHWC
        gradient of the target for which that is largest; and whether that gradient was finite.
    """
    one_hot = functools.partial(jax.nn.one_hot, num_classes=logits.shape[1], dtype=logits.dtype)

    def evaluate_target(column: jax.Array, carry: tuple) -> tuple:
        maxima, *best = carry
        weights = (one_hot(targets[:, column]) - one_hot(task.labels)) * (
            -1 if task.targeted else 1
        )
        (gradient,) = pull_back(weights)
        is_finite = jnp.isfinite(gradient)
        gradient = jnp.where(is_finite, gradient, 0)
        margin = jnp.where(weights != 0, weights * logits, 0).sum(1)
        maximum = jnp.nan_to_num(margin + _compute_max_gain(task.ball, gradient), nan=-jnp.inf)
        is_best = (column == 0) | (maximum > maxima.max(1))
        best = select_per_image(is_best, [gradient, is_finite.all(_PIXEL_AXES)], best)
        return maxima.at[:, column].set(maximum), *best

    initial_carry = (
        jnp.full_like(targets, -jnp.inf, jnp.float32),
        jnp.zeros_like(task.ball.centres),
        jnp.ones_like(task.labels, bool),
    )
    return jax.lax.fori_loop(0, column_count, evaluate_target, initial_carry)


def _compute_max_gain(ball: Ball, gradient: jax.Array) -> jax.Array:
    """Returns each image's maximum of `gradient` · perturbation within `ball`."""
    step = _OVERSIZED_STEP * ball.radius * ball.direction(gradient)
    return (gradient * (ball.project(ball.centres + step) - ball.centres)).sum(_PIXEL_AXES)
