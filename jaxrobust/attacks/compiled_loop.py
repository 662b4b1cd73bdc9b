"""A segment of attack steps as one program, with the model at a single call site.

The loss, the number of steps and the index of the step rule are arguments, so one compilation
serves them all.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.attacks.ascent import StepRule, finish_ascent_step
from jaxrobust.attacks.base import Info, State
from jaxrobust.attacks.estimators import Estimate
from jaxrobust.attacks.losses import Loss
from jaxrobust.attacks.task import Task
from jaxrobust.runtime.sharding import make_batch_sharding, make_replicated_sharding
from jaxrobust.sampling.gradient import ProgramContext

# A function of the model's arrays, the loss, the step's index, the task and the current images.
type EstimateFunction = Callable[[Any, Loss, Any, Task, jax.Array], Estimate]


def run_steps(
    take_step: Callable[[State], tuple[State, Info]],
    state: State,
    step_count: Any,
    segment_steps: int,
) -> tuple[State, Info]:
    """Returns the state after a traced `step_count` of calls to `take_step`, and their trace.

    The arrays of the trace have the shape (images, `segment_steps`). The columns from `step_count`
    on are zero.
    """

    def run_step(index: jax.Array, carry: tuple[State, Info]) -> tuple[State, Info]:
        state, trace = carry
        state, info = take_step(state)
        info = _convert_dtypes(info, trace)
        return state, jax.tree.map(lambda x, column: x.at[:, index].set(column), trace, info)

    zeros = jnp.zeros((len(state.images), segment_steps), jnp.float32)
    return jax.lax.fori_loop(0, step_count, run_step, (state, Info(zeros, zeros != 0, zeros)))


class CompiledLoop:
    """Runs up to `segment_steps` steps of any of `rules` in each call of `run_segment`.

    Its states hold a buffer pool in `State.memory`. `pack_state` and `unpack_state` convert them.

    Args:
        context: The mesh and the compiler options.
        compute_estimate: The estimator, sharded over the devices.
        rules: The branches of the loop's body.
        segment_steps: The number of columns of each segment's trace.
    """

    def __init__(
        self,
        context: ProgramContext,
        compute_estimate: EstimateFunction,
        rules: tuple[StepRule, ...],
        segment_steps: int,
    ) -> None:
        self._compute_estimate = compute_estimate
        self._rules = (*rules, _StoreEstimate())
        self.segment_steps = segment_steps
        # With fixed shardings, the first segment and the later ones share a compilation.
        sharded: Any = make_batch_sharding(context.mesh)
        replicated: Any = make_replicated_sharding(context.mesh)
        shardings = State(sharded, sharded, sharded, _BufferPool(sharded, replicated), replicated)
        self.pack_state = jax.jit(self._pack_state, out_shardings=shardings)
        self._program = context.jit_function(self._run_segment, out_shardings=(shardings, sharded))

    def run_segment(
        self, arrays: Any, loss: Loss, rule: Any, task: Task, state: State, step_count: int
    ) -> tuple[State, Info]:
        """Dispatches `step_count` steps from a packed `state`, and returns as `run_steps` does."""
        rule_index = np.int32(self._rules.index(rule))
        return self._program(arrays, loss, rule_index, task, state, np.int32(step_count))

    def compute_estimate(
        self, arrays: Any, loss: Loss, step: int, task: Task, state: State
    ) -> Estimate:
        """Returns the estimate at an unpacked `state`, for a step rule that is not a branch."""
        rule = _StoreEstimate()
        # A custom `Attack.move` need not advance the step counter, which selects the samples.
        step_counter = state.clock._replace(step=state.clock.step * 0 + step)
        packed = self.pack_state(task, state._replace(memory=None, clock=step_counter))
        packed, _ = self.run_segment(arrays, loss, rule, task, packed, 1)
        return self.unpack_state(rule, task, packed).memory

    @staticmethod
    def unpack_state(rule: Any, task: Task, state: State) -> State:
        """Returns a packed `state` with the state of `rule` in place of the buffer pool."""
        return state._replace(memory=state.memory.read_state(_get_state_shapes(rule, task)))

    def _pack_state(self, task: Task, state: State) -> State:
        state_shapes = [_get_state_shapes(rule, task) for rule in self._rules]
        pool = _BufferPool.from_shapes(state_shapes, len(task.labels))
        return state._replace(memory=pool.write_state(state.memory))

    def _run_segment(
        self, arrays: Any, loss: Loss, rule_index: Any, task: Task, state: State, step_count: Any
    ) -> tuple[State, Info]:
        def apply_rule(rule: StepRule, state: State, estimate: Estimate) -> tuple[State, Info]:
            unpacked = self.unpack_state(rule, task, state)
            next_state, info = rule(task, unpacked, estimate)
            next_state = _convert_dtypes(next_state, unpacked)
            return next_state._replace(memory=state.memory.write_state(next_state.memory)), info

        branches = [functools.partial(apply_rule, rule) for rule in self._rules]

        def take_step(state: State) -> tuple[State, Info]:
            estimate = self._compute_estimate(arrays, loss, state.clock.step, task, state.images)
            return jax.lax.switch(rule_index, branches, state, estimate)

        return run_steps(take_step, state, step_count, self.segment_steps)


@dataclasses.dataclass(frozen=True)
class _StoreEstimate:
    """A step rule that does not move, and stores the estimate in `State.memory`."""

    def make_state_template(self, task: Task) -> Estimate:
        scalars = jnp.zeros(len(task.labels), jnp.float32)
        return Estimate(task.ball.centres, scalars, scalars, scalars)

    def __call__(self, task: Task, state: State, estimate: Estimate) -> tuple[State, Info]:
        return finish_ascent_step(state, estimate, state.images, estimate)


class _BufferPool(NamedTuple):
    """Buffers common to the states of all rules, so that the loop carries only the largest state.

    Each field maps a type and an ordinal to a buffer. Those in `sharded` have a row for each image.
    """

    sharded: Any
    replicated: Any

    @classmethod
    def from_shapes(cls, state_shapes: list[Any], image_count: int) -> _BufferPool:
        pool = cls({}, {})
        for shapes in state_shapes:
            for name, leaf in _name_leaves(shapes):
                buffers = pool.sharded if leaf.shape[:1] == (image_count,) else pool.replicated
                buffers[name] = jnp.zeros(leaf.shape, leaf.dtype)
        return pool

    def read_state(self, shapes: Any) -> Any:
        buffers = self.sharded | self.replicated
        leaves = [buffers[name] for name, _ in _name_leaves(shapes)]
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    def write_state(self, rule_state: Any) -> _BufferPool:
        leaves = dict(_name_leaves(rule_state))
        assert leaves.keys() <= self.sharded.keys() | self.replicated.keys()
        return _BufferPool(
            *({name: leaves.get(name, x) for name, x in buffers.items()} for buffers in self)
        )


def _name_leaves(tree: Any) -> Iterator[tuple[str, Any]]:
    counts = collections.Counter[str]()
    for leaf in jax.tree.leaves(tree):
        type_name = f"{leaf.dtype}{leaf.shape}"
        counts[type_name] += 1
        yield f"{type_name}{counts[type_name]}", leaf


def _get_state_shapes(rule: StepRule, task: Task) -> Any:
    return _make_state_template.eval_shape(rule, task)


@jax.jit(static_argnums=0)  # For the cache of its traces.
def _make_state_template(rule: StepRule, task: Task) -> Any:
    return rule.make_state_template(task)


def _convert_dtypes[Tree](tree: Tree, template: Tree) -> Tree:
    return jax.tree.map(lambda x, y: jnp.asarray(x, y.dtype), tree, template)
