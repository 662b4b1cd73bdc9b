"""Compiles the steps of attacks, and runs them on all devices.

An `AttackMethod` is compiled from its `init` and `step`. For an `Attack`, only the estimator
contains the model, so one compilation of it serves every loss, update rule and number of steps.
"""

import copy
import dataclasses
import functools
import numbers
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.attacks.ascent import Attack, PixelStep, StepRule
from jaxrobust.attacks.base import AttackMethod, Info, State
from jaxrobust.attacks.compiled_loop import CompiledLoop, EstimateFunction, run_steps
from jaxrobust.attacks.estimators import Estimate, Estimator
from jaxrobust.attacks.losses import Loss
from jaxrobust.attacks.registry import GRADIENT_ATTACKS
from jaxrobust.attacks.task import Task, Victim
from jaxrobust.interfaces import Classifier, Defense
from jaxrobust.runtime.backend import get_profile
from jaxrobust.runtime.batching import round_down_to_power_of_two
from jaxrobust.runtime.compilation import shard_program
from jaxrobust.sampling.gradient import Block, GradientExecutor, ProgramContext

_REGISTERED_RULES = tuple(dict.fromkeys(PixelStep(x.update) for x in GRADIENT_ATTACKS.values()))
_QUEUED_CALLS = 2  # Dispatched before the host blocks, so that the devices are never idle.
_METHOD_SEGMENT_STEPS = 32  # If the profile has none. Square takes thousands of short steps.
_SUBSET_CHUNK_DIVISOR = 4


class AttackOutput(NamedTuple):
    """One run of an attack, on the host.

    Attributes:
        images: The last `State.images`.
        best: The last `State.best`.
        trace: The diagnostics of all steps. Its arrays have the shape (images, steps).
    """

    images: np.ndarray
    best: np.ndarray
    trace: Info


class AscentSpec(NamedTuple):
    """One gradient ascent, in pixel space or in parameter space.

    Attributes:
        move: A `StepRule`, or any other function with the signature of `Attack.move`.
        make_state: Returns a block's first state.
        get_output: Returns the arrays to keep of a block's last state, with a row for each image.
    """

    estimator: Estimator
    loss: Loss
    move: Callable[[Task, State, Estimate], tuple[State, Info]]
    steps: int
    make_state: Callable[[Block[Task]], State]
    get_output: Callable[[State], Any]


class AttackExecutor(GradientExecutor):
    """A `GradientExecutor` that runs attacks.

    If the backend profile compiles the loop over steps, `rules` are the branches of that loop. The
    host dispatches each step of any other rule, to the same compilation of the model.
    """

    def __init__(
        self,
        model: Classifier,
        defense: Defense | None,
        identity: Hashable,
        shape: tuple[int, ...],
        chunk_size: int | None,
        rules: tuple[StepRule, ...] = _REGISTERED_RULES,
    ) -> None:
        super().__init__(model, defense, identity, shape, chunk_size)
        self._rules = rules if get_profile().attack_segment_steps else ()

    def make_subset_executor(self) -> AttackExecutor:
        """Returns a copy with smaller blocks, which needs less padding for a subset of a block.

        Its block size is fixed too, so subsets of all sizes use the same compilation.
        """
        images_per_device = round_down_to_power_of_two(
            max(self._chunk_size // _SUBSET_CHUNK_DIVISOR, 1)
        )
        executor = copy.copy(self)
        executor._image_count = min(self._image_count, images_per_device * jax.local_device_count())
        return executor

    def run(self, attack: AttackMethod, task: Task) -> AttackOutput:
        """Takes all the steps of `attack`, for a `task` with any number of images."""
        if not isinstance(attack, Attack) or type(attack).step is not Attack.step:
            run_block = functools.partial(self._run_method_block, attack)
            return self.map_blocks(run_block, task, attack.samples)
        overrides_move = type(attack).move is not Attack.move
        spec = AscentSpec(
            attack.estimator,
            attack.loss,
            attack.move if overrides_move else PixelStep(attack.update),
            attack.steps,
            make_state=lambda block: attack.init(block.batch),
            get_output=lambda state: (state.images, state.best),
        )
        (images, best), trace = self.run_ascent(spec, task)
        return AttackOutput(images, best, trace)

    def run_ascent(self, spec: AscentSpec, task: Task) -> tuple[Any, Info]:
        """Returns the result of `spec.get_output` and the trace, on the host, for all images."""
        run_block = functools.partial(self._run_ascent_block, spec)
        return self.map_blocks(run_block, task, spec.estimator.samples)

    def _run_method_block(self, attack: AttackMethod, block: Block[Task]) -> AttackOutput:
        segment_steps = get_profile().attack_segment_steps or _METHOD_SEGMENT_STEPS
        init_state, run_segment = self.compile_program(
            _build_method_programs,
            block.context,
            attack,
            segment_steps,
            has_custom_code=_has_custom_code(attack),
        )

        def take_steps(state: State, _: int, step_count: int) -> tuple[State, Info]:
            return run_segment((block.arrays, np.int32(step_count)), (block.batch, state))

        state = init_state(None, block.batch)
        state, trace = _dispatch_segments(take_steps, state, attack.steps, segment_steps)
        images, best = map(np.concatenate, jax.device_get((state.images, state.best)))
        return AttackOutput(images, best, trace)

    def _run_ascent_block(self, spec: AscentSpec, block: Block[Task]) -> tuple[Any, Info]:
        program = self.compile_program(
            _build_ascent_program,
            block.context,
            spec.estimator,
            self._rules,
            has_custom_code=_has_custom_code(spec.estimator) or _has_custom_code(spec.loss),
        )
        task = block.batch
        state = spec.make_state(block)

        if isinstance(program, CompiledLoop) and spec.move in self._rules:

            def take_steps(state: State, _: int, step_count: int) -> tuple[State, Info]:
                return program.run_segment(
                    block.arrays, spec.loss, spec.move, task, state, step_count
                )

            state = program.pack_state(task, state)
            state, trace = _dispatch_segments(take_steps, state, spec.steps, program.segment_steps)
            return spec.get_output(program.unpack_state(spec.move, task, state)), trace

        def take_step(state: State, step: int, _: int) -> tuple[State, Info]:
            if isinstance(program, CompiledLoop):
                estimate = program.compute_estimate(block.arrays, spec.loss, step, task, state)
            else:
                estimate = program(block.arrays, spec.loss, np.int32(step), task, state.images)
            return spec.move(task, state, estimate)

        state, trace = _dispatch_segments(take_step, state, spec.steps, 1)
        return spec.get_output(state), trace


def _has_custom_code(value: Any) -> bool:
    """Returns whether an attack or a component of one holds anything but our classes or scalars."""
    if isinstance(value, tuple):
        return any(map(_has_custom_code, value))
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("jaxrobust."):
        return any(_has_custom_code(getattr(value, x.name)) for x in dataclasses.fields(value))
    return not isinstance(value, numbers.Number | str | None)


def _dispatch_segments(
    take_steps: Callable[[State, int, int], tuple[State, Info]],
    state: State,
    total_steps: int,
    segment_steps: int,
) -> tuple[State, Info]:
    """Calls `take_steps(state, first_step, step_count)` on each segment of the steps.

    It blocks on the oldest queued call each time, so that an interrupt takes effect soon.

    Returns:
        The last state, and the trace on the host, whose arrays have the shape (images, steps).
    """
    traces = []
    for index, first_step in enumerate(range(0, total_steps, segment_steps)):
        state, trace = take_steps(state, first_step, min(segment_steps, total_steps - first_step))
        traces.append(trace)
        if index >= _QUEUED_CALLS:
            traces[index - _QUEUED_CALLS] = jax.device_get(traces[index - _QUEUED_CALLS])
    traces = jax.device_get(traces)
    return state, jax.tree.map(lambda *columns: np.column_stack(columns)[:, :total_steps], *traces)


def _make_victim(context: ProgramContext, arrays: Any) -> Victim:
    return Victim(*context.combine(arrays), context.chunk_size, context.sample_axis_name)


def _build_method_programs(
    context: ProgramContext, attack: AttackMethod, segment_steps: int
) -> tuple[Callable, Callable]:
    """Returns the compiled `attack.init`, and up to `segment_steps` compiled `attack.step`s.

    Between calls, every array of the state has an extra leading axis over the devices, so the
    attack's state can hold arrays with and without an image axis.
    """

    def add_device_axis(state: State) -> State:
        return jax.tree.map(lambda x: jnp.asarray(x)[None], state)

    def init_state(_: None, task: Task) -> State:
        return add_device_axis(attack.init(task))

    def run_segment(shared: Any, batch: tuple[Task, State]) -> tuple[State, Info]:
        arrays, step_count = shared
        task, state = batch
        take_step = functools.partial(attack.step, _make_victim(context, arrays), task)
        state = jax.tree.map(lambda x: x[0], state)
        state, trace = run_steps(take_step, state, step_count, segment_steps)
        return add_device_axis(state), trace

    return (
        context.jit_function(shard_program(init_state, context.mesh)),
        context.jit_function(shard_program(run_segment, context.mesh)),
    )


def _build_ascent_program(
    context: ProgramContext, estimator: Estimator, rules: tuple[StepRule, ...]
) -> CompiledLoop | EstimateFunction:
    """Returns the loop over steps, or only the compiled estimator if there are no `rules`."""

    def compute_shard_estimate(shared: Any, batch: tuple[Task, jax.Array]) -> Estimate:
        arrays, loss, step = shared
        task, images = batch
        return estimator(_make_victim(context, arrays), task, loss, images, step)

    def compute_estimate(arrays: Any, loss: Loss, step: Any, task: Task, images: Any) -> Estimate:
        program = shard_program(compute_shard_estimate, context.mesh)
        return program((arrays, loss, step), (task, images))

    if not rules:
        return context.jit_function(compute_estimate)
    return CompiledLoop(context, compute_estimate, rules, get_profile().attack_segment_steps)
