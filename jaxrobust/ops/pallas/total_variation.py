"""Chambolle's iteration and its transpose, with one cluster of thread blocks for each image.

A thread handles all channels of a pixel. Iteration i computes the estimate u_i from the dual field
p_i, and then p_{i+1}. It stores both in slot i modulo the number of slots of the history: one slot
for the value, and `_HISTORY_LENGTH` for the gradient, which recomputes any older iterations.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrobust.ops.pallas.launch import MAX_BLOCK_SIZE, ArraySpec, launch_kernel
from jaxrobust.ops.pallas.threads import Buffer, ThreadGroup, run_loop

_HISTORY_LENGTH = 32
_MIN_CLUSTER_PIXELS = 2**13

Channels = list[jax.Array]  # One value for each channel of a pixel.
Field = list[Channels]  # Along rows, along columns and, with colour, across channels.


class StoppingRule(NamedTuple):
    """Stop when the energy changes by under `tolerance` of its first value, or at the limit."""

    tolerance: float
    max_iterations: int


def supports_shape(shape: tuple[int, ...]) -> bool:
    """Returns whether the history for CHW planes of this shape has int32 indices."""
    return 4 * _HISTORY_LENGTH * math.prod(shape) < 2**31


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def denoise_planes(
    rule: StoppingRule, planes: jax.Array, weight: jax.Array, coupling: jax.Array
) -> jax.Array:
    """Denoises CHW `planes`. `coupling` is 1 if the channels form one volume, and otherwise 0."""

    def run_kernel(solver: _Solver) -> None:
        solver.run_iterations(jnp.int32(rule.max_iterations))

    (history,) = _launch_solver(
        run_kernel, "total_variation", rule, 1, [planes, weight, coupling], []
    )
    return history[0, 0]


def _compute_gradient(rule: StoppingRule, inputs: tuple, cotangent: jax.Array) -> tuple:
    planes = inputs[0]
    field_spec = ArraySpec((_count_axes(planes.shape), *planes.shape), jnp.float32)
    outputs = [ArraySpec(planes.shape, jnp.float32)] * 2 + [field_spec] * 2
    name = "total_variation_gradient"
    _, gradient, *_ = _launch_solver(
        _transpose_iterations, name, rule, _HISTORY_LENGTH, [*inputs, cotangent], outputs
    )
    return gradient, None, None


denoise_planes.defvjp(
    lambda rule, *inputs: (denoise_planes(rule, *inputs), inputs), _compute_gradient
)


def _count_axes(shape: tuple[int, ...]) -> int:
    return 3 if shape[0] > 1 else 2


def _launch_solver(
    run_kernel: Callable[..., None],
    name: str,
    rule: StoppingRule,
    slot_count: int,
    inputs: list[jax.Array],
    outputs: list[ArraySpec],
) -> list[jax.Array]:
    """Calls `run_kernel(solver, *further_inputs, *outputs)`, and returns the history first."""
    shape = inputs[0].shape

    def start_solver(group: ThreadGroup, planes: Buffer, *buffers: Buffer) -> None:
        weight, coupling, *others = buffers
        history = others.pop(len(inputs) - 3)
        scalars = group.load(weight, 0), group.load(coupling, 0)
        run_kernel(_Solver(group, shape, rule, slot_count, planes, history, *scalars), *others)

    is_large = shape[1] * shape[2] >= _MIN_CLUSTER_PIXELS
    return launch_kernel(
        start_solver,
        inputs,
        [ArraySpec((slot_count, 1 + _count_axes(shape), *shape), jnp.float32), *outputs],
        name=name,
        block_size=MAX_BLOCK_SIZE // 2,
        cluster_size=8 if is_large else 1,
    )


@dataclasses.dataclass(frozen=True)
class _Solver:
    group: ThreadGroup
    shape: tuple[int, ...]
    rule: StoppingRule
    slot_count: int
    planes: Buffer
    history: Buffer
    weight: jax.Array
    coupling: jax.Array

    @property
    def pixel_count(self) -> int:
        return self.shape[1] * self.shape[2]

    def get_slot(self, iteration: jax.Array) -> jax.Array:
        """Returns the index of an iteration's estimate in the history. Its field follows it."""
        slot = lax.rem(iteration + self.slot_count, jnp.int32(self.slot_count))
        return slot * (self.history.size // self.slot_count)

    def load_channels(self, buffer: Buffer, index: jax.Array, array: int = 0) -> Channels:
        """Loads one pixel of the CHW array number `array` of those that start at `index`."""
        planes = range(array * self.shape[0], (array + 1) * self.shape[0])
        return [self.group.load(buffer, index, plane * self.pixel_count) for plane in planes]

    def store_channels(
        self, buffer: Buffer, index: jax.Array, values: Channels, mask: jax.Array, array: int = 0
    ) -> None:
        for channel, value in enumerate(values):
            offset = (array * self.shape[0] + channel) * self.pixel_count
            self.group.store(buffer, index, value, mask, offset)

    def load_field(self, buffer: Buffer, index: jax.Array, first: int) -> Field:
        return [
            self.load_channels(buffer, index, first + x) for x in range(_count_axes(self.shape))
        ]

    def compute_negative_divergence(
        self, buffer: Buffer, start: jax.Array, pixel: jax.Array, first: int
    ) -> Channels:
        """Returns minus the divergence of the field whose first array is number `first`."""
        width = self.shape[2]
        field = self.load_field(buffer, start + pixel, first)
        has_previous = pixel >= width, lax.rem(pixel, jnp.int32(width)) > 0
        previous = []
        for axis, (exists, step) in enumerate(zip(has_previous, (width, 1), strict=True)):
            index = start + jnp.where(exists, pixel - step, pixel)
            values = self.load_channels(buffer, index, first + axis)
            previous.append([jnp.where(exists, value, 0) for value in values])
        if len(field) == 3:
            previous.append([jnp.float32(0), *field[2][:-1]])
        return [
            functools.reduce(jnp.add, (x[c] - y[c] for x, y in zip(previous, field, strict=True)))
            for c in range(self.shape[0])
        ]

    def compute_differences(
        self, buffer: Buffer, start: jax.Array, pixel: jax.Array
    ) -> tuple[Channels, Field]:
        """Returns a pixel of an estimate, and its forward differences."""
        width = self.shape[2]
        values = self.load_channels(buffer, start + pixel)
        has_next = pixel < self.pixel_count - width, lax.rem(pixel, jnp.int32(width)) < width - 1
        following = [
            self.load_channels(buffer, start + jnp.where(exists, pixel + step, pixel))
            for exists, step in zip(has_next, (width, 1), strict=True)
        ]
        if len(values) > 1:
            pairs = zip(values, [*values[1:], values[-1]], strict=True)
            following.append([jnp.where(self.coupling > 0, y, x) for x, y in pairs])
        return values, [[y - x for x, y in zip(values, row, strict=True)] for row in following]

    def run_iterations(self, limit: jax.Array) -> tuple[jax.Array, Channels]:
        """Returns the iterations run, at most `limit`, and how many of them moved each channel.

        A channel that has stopped is independent of the others. Its field goes on changing, but
        with one slot its estimate, which is the result, is no longer stored.
        """
        group = self.group
        channels = range(self.shape[0])
        step = 1 / (4 + 2 * self.coupling)
        step_over_weight = step / self.weight

        def is_running(state: tuple) -> jax.Array:
            iteration, updates, *_ = state
            return (functools.reduce(jnp.maximum, updates) == iteration) & (iteration < limit)

        def run_iteration(state: tuple) -> tuple:
            iteration, updates, first_changes, old_energies = state
            slot = self.get_slot(iteration)
            old_slot = self.get_slot(iteration - 1)

            def store_estimate(pixel: jax.Array, in_range: jax.Array, _: None) -> None:
                planes = self.load_channels(self.planes, pixel)
                negative_divergence = self.compute_negative_divergence(
                    self.history, old_slot, pixel, 1
                )
                for c in channels:
                    estimate = planes[c] + jnp.where(iteration > 0, negative_divergence[c], 0)
                    mask = in_range & ((updates[c] == iteration) | (self.slot_count > 1))
                    group.store(self.history, slot + pixel, estimate, mask, c * self.pixel_count)

            def update_field(pixel: jax.Array, in_range: jax.Array, energies: Channels) -> Channels:
                planes = self.load_channels(self.planes, pixel)
                field = self.load_field(self.history, old_slot + pixel, 1)
                estimate, differences = self.compute_differences(self.history, slot, pixel)
                norms = [jnp.sqrt(_sum_products(differences, differences, c)) for c in channels]
                factors = [1 / (1 + step_over_weight * norm) for norm in norms]
                for axis, (p, g) in enumerate(zip(field, differences, strict=True)):
                    moved = [
                        (jnp.where(iteration > 0, p[c], 0) - step * g[c]) * factors[c]
                        for c in channels
                    ]
                    self.store_channels(self.history, slot + pixel, moved, in_range, 1 + axis)
                terms = [(estimate[c] - planes[c]) ** 2 + self.weight * norms[c] for c in channels]
                return [energies[c] + jnp.where(in_range, terms[c], 0) for c in channels]

            group.for_each(self.pixel_count, store_estimate)
            group.synchronize()
            energies: Channels = group.for_each(self.pixel_count, update_field, zero_energies)
            changes = group.reduce(lax.add, *(energies[c] - old_energies[c] for c in channels))
            total_change = functools.reduce(jnp.add, changes)
            changes = [abs(jnp.where(self.coupling > 0, total_change, x)) for x in changes]
            first_changes = [
                jnp.where(iteration > 0, first_changes[c], changes[c]) for c in channels
            ]
            for c in channels:
                moves = (updates[c] == iteration) & (iteration + 1 < self.rule.max_iterations)
                moves &= changes[c] > self.rule.tolerance * first_changes[c]
                updates[c] += moves.astype(jnp.int32)
            return iteration + 1, updates, first_changes, energies

        zero_energies = [group.broadcast(0, jnp.float32) for _ in channels]
        zeros = [jnp.int32(0) for _ in channels], [jnp.float32(0) for _ in channels]
        return lax.while_loop(is_running, run_iteration, (jnp.int32(0), *zeros, zero_energies))[:2]


def _sum_products(first: Field, second: Field, channel: int) -> jax.Array:
    pairs = zip(first, second, strict=True)
    return functools.reduce(jnp.add, (x[channel] * y[channel] for x, y in pairs))


def _transpose_iterations(
    solver: _Solver,
    cotangent: Buffer,
    gradient: Buffer,
    d_estimate: Buffer,
    d_field: Buffer,
    d_differences: Buffer,
) -> None:
    """Computes the VJP from the last iteration to the first. `d_x` holds the cotangent of x."""
    group = solver.group
    channels = range(solver.shape[0])
    zero = jnp.int32(0)

    def initialize_pixel(pixel: jax.Array, in_range: jax.Array, _: None) -> None:
        values = solver.load_channels(cotangent, pixel)
        for buffer in (gradient, d_estimate):
            solver.store_channels(buffer, pixel, values, in_range)
        for axis in range(_count_axes(solver.shape)):
            solver.store_channels(d_field, pixel, [jnp.float32(0)] * len(values), in_range, axis)

    def transpose_estimate(pixel: jax.Array, in_range: jax.Array, _: None) -> None:
        negative_divergence = solver.compute_negative_divergence(d_differences, zero, pixel, 0)
        totals = [
            x + y
            for x, y in zip(solver.load_channels(gradient, pixel), negative_divergence, strict=True)
        ]
        solver.store_channels(d_estimate, pixel, negative_divergence, in_range)
        solver.store_channels(gradient, pixel, totals, in_range)

    def transpose_iteration(iteration: jax.Array, updates: Channels) -> None:
        slot = solver.get_slot(iteration)
        steps = [jnp.where(iteration < x, 1 / (4 + 2 * solver.coupling), 0) for x in updates]
        inverse_weight = 1 / solver.weight

        def transpose_update(pixel: jax.Array, in_range: jax.Array, _: None) -> None:
            differences = solver.compute_differences(solver.history, slot, pixel)[1]
            field = solver.load_field(solver.history, slot + pixel, 1)
            terms = (
                solver.load_field(d_field, pixel, 0),
                solver.compute_differences(d_estimate, zero, pixel)[1],
            )
            norms = [jnp.sqrt(_sum_products(differences, differences, c)) for c in channels]
            factors = [1 / (1 + steps[c] * inverse_weight * norms[c]) for c in channels]
            d_previous_field = [
                [(x[c] + y[c]) * factors[c] for c in channels] for x, y in zip(*terms, strict=True)
            ]
            norm_factors = [
                _sum_products(d_previous_field, field, c)
                * inverse_weight
                / jnp.where(norms[c] > 0, norms[c], jnp.inf)
                for c in channels
            ]
            for axis, (p, g) in enumerate(zip(d_previous_field, differences, strict=True)):
                solver.store_channels(d_field, pixel, p, in_range, axis)
                values = [-steps[c] * (p[c] + norm_factors[c] * g[c]) for c in channels]
                solver.store_channels(d_differences, pixel, values, in_range, axis)

        for run_pass in (transpose_update, transpose_estimate):
            group.for_each(solver.pixel_count, run_pass)
            group.synchronize()

    def transpose_latest_iterations(limit: jax.Array) -> jax.Array:
        end, updates = solver.run_iterations(limit)
        count = jnp.minimum(end, solver.slot_count)
        run_loop(count, lambda done, _: transpose_iteration(end - 1 - done, updates))
        return end - count

    group.for_each(solver.pixel_count, initialize_pixel)
    lax.while_loop(
        lambda limit: limit > 0, transpose_latest_iterations, jnp.int32(solver.rule.max_iterations)
    )
