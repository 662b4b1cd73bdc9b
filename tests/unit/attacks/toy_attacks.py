"""Implementations of `AttackMethod` that are not a gradient ascent."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxrobust.attacks import AttackStream, Info, advance_state, make_initial_state


@dataclasses.dataclass(frozen=True)
class RandomSearch:
    """Moves a few random pixels to a random bound, and keeps the change if the margin increases."""

    steps: int = 500
    samples = 1

    def init(self, task):
        best_progress = jnp.full(len(task.labels), -jnp.inf)
        return make_initial_state(task.ball.centres, self.steps, best_progress)

    def step(self, victim, task, state):
        keys = task.stream(AttackStream.DIRECTION, state.clock.step)
        normal = jax.vmap(lambda key: jax.random.normal(key, state.images.shape[1:]))(keys)
        bounds = task.ball.centres + task.ball.radius * jnp.sign(normal)
        proposal = task.ball.project(jnp.where(abs(normal) > 1.5, bounds, state.images))
        defense_keys = task.stream(AttackStream.DEFENSE, state.clock.step)
        progress = task.compute_progress(victim.compute_logits(defense_keys, proposal))
        images = jnp.where((progress > state.memory)[:, None, None, None], proposal, state.images)
        best_progress = jnp.maximum(progress, state.memory)
        return advance_state(state, images, best_progress), Info(best_progress)


@dataclasses.dataclass(frozen=True)
class MinimumNormAttack:
    """DeepFool: moves just beyond the linearised decision boundary, and ignores the budget."""

    steps: int = 3
    samples = 1

    def init(self, task):
        return make_initial_state(task.ball.centres, self.steps)

    def step(self, victim, task, state):
        keys = task.stream(AttackStream.DEFENSE, state.clock.step)
        progress, pull_back = jax.vjp(
            lambda images: task.compute_progress(victim.compute_logits(keys, images)), state.images
        )
        (gradient,) = pull_back(jnp.ones_like(progress))
        direction = task.ball.direction(gradient)
        distance = (1e-4 - progress) / (direction * gradient).sum((1, 2, 3))
        images = state.images + distance[:, None, None, None] * direction
        return advance_state(state, images), Info(progress)
