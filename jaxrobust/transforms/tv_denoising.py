"""Total-variation denoising by Chambolle's projection algorithm (2004).

Images are CHW planes here. The dual field p has one such array for each axis that is smoothed, and
the estimate is u = image − div p.
"""

from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxrobust.ops.pallas import total_variation as kernel
from jaxrobust.ops.pallas.verification import KernelCheck
from jaxrobust.runtime.batching import ceil_div
from jaxrobust.transforms.validation import validate_image

_TOLERANCE = 2e-4
_MAX_ITERATIONS = 200

# The backward pass recomputes `_SEGMENT_LENGTH` iterations at a time, from the fields that the
# forward pass saved at the iterations `_CHECKPOINTS`. Those are multiples of the segment length,
# and sparser at the high counts that few images need.
_SEGMENT_LENGTH = 8
_CHECKPOINTS = np.array([0, 8, 16, 24, 40, 64, 112, _MAX_ITERATIONS], np.int32)
_KERNEL = KernelCheck("total variation", lambda image: total_variation(image, 0.1, True), 1e-4)

type _Field = tuple[jax.Array, ...]  # Along rows, along columns and, with colour, across channels.


class _DenoisingProblem(NamedTuple):
    planes: jax.Array
    weight: jax.Array
    coupling: jax.Array  # 1 if the channels form one volume, else 0.


class _Iterate(NamedTuple):
    field: _Field
    estimate: jax.Array  # With one element of zero padding at the end of each axis.


class _SolverState(NamedTuple):
    """The carry of the iteration. The last four fields are indexed by channel."""

    iteration: jax.Array
    iterate: _Iterate
    update_counts: jax.Array
    is_running: jax.Array
    initial_energy: jax.Array
    row_energies: jax.Array


class _SolverResiduals(NamedTuple):
    """What the backward pass needs from the forward pass."""

    problem: _DenoisingProblem
    update_counts: jax.Array
    checkpoints: _Field  # Stacked along a first axis that follows `_CHECKPOINTS`.


class _Cotangents(NamedTuple):
    """The cotangents of one update's field and differences, and the sum so far for the planes."""

    field: _Field
    differences: _Field
    planes: jax.Array


def total_variation(image: jax.Array, weight: ArrayLike, per_channel: ArrayLike) -> jax.Array:
    """Returns an approximation of the u that minimises ½ Σ (u − image)² + `weight` · Σ |∇u|.

    The iteration stops when the energy changes by less than 2e-4 of its initial value, or after 200
    iterations. The gradient holds the number of iterations and `weight` constant.

    Args:
        image: One HWC image.
        weight: The strength of the smoothing, in pixel units.
        per_channel: Whether each channel is smoothed, and stops, independently. If not, the
            channels form a third axis.
    """
    image = validate_image(image)
    problem = _make_problem(image, weight, per_channel)
    if kernel.supports_shape(problem.planes.shape) and _KERNEL.is_enabled(image.shape):
        rule = kernel.StoppingRule(_TOLERANCE, _MAX_ITERATIONS)
        return jnp.moveaxis(kernel.denoise_planes(rule, *problem), 0, 2)
    return jnp.moveaxis(_denoise_planes(problem), 0, 2)


def count_updates(image: jax.Array, weight: ArrayLike, per_channel: ArrayLike) -> jax.Array:
    """Returns how many updates `total_variation` applies to each channel, with shape C."""
    _, residuals = _solve_problem(_make_problem(image, weight, per_channel))
    return residuals.update_counts


def _make_problem(image: jax.Array, weight: ArrayLike, per_channel: ArrayLike) -> _DenoisingProblem:
    planes = jnp.moveaxis(image, 2, 0)
    is_coupled = jnp.logical_not(per_channel) & (len(planes) > 1)
    weight = jnp.maximum(jnp.asarray(weight, jnp.float32), 1e-9)
    # This is `match_varying_axes` with another trace, which must not change: runs in format 1
    # identify user code that calls `total_variation` by a hash of its trace.
    zero = jnp.zeros_like(planes[0, 0, 0] * weight * is_coupled)
    return _DenoisingProblem(planes + zero, weight + zero, is_coupled + zero)


def _get_smoothed_axes(planes: jax.Array) -> tuple[int, ...]:
    return (1, 2, 0) if len(planes) > 1 else (1, 2)


def _subtract_divergence(planes: ArrayLike, field: _Field) -> jax.Array:
    """Returns `planes` − div `field`, with one element of zero padding at the end of each axis."""
    terms = []
    for component, axis in zip(field, _get_smoothed_axes(field[0]), strict=True):
        padding = [(1, 0) if index == axis else (0, 0) for index in range(3)]
        terms.append(jnp.pad(lax.slice_in_dim(component, 0, -1, axis=axis), padding) - component)
    return jnp.pad(reduce(jnp.add, terms) + planes, (0, 1))


def _remove_padding(estimate: jax.Array, shifted_axis: int | None = None) -> jax.Array:
    """Returns `estimate` without its padding, shifted by one element along `shifted_axis`."""
    slices = (slice(1, None) if axis == shifted_axis else slice(-1) for axis in range(3))
    return estimate[tuple(slices)]


def _compute_differences(problem: _DenoisingProblem, estimate: jax.Array) -> _Field:
    """Returns ∇ `estimate` as forward differences, with 0 at the last element of each axis.

    Its adjoint is `_subtract_divergence(0, ·)`.
    """
    shape = problem.planes.shape
    differences = []
    for axis in _get_smoothed_axes(problem.planes):
        has_next = lax.broadcasted_iota(jnp.int32, shape, axis) < shape[axis] - 1
        has_next &= problem.coupling > 0 if axis == 0 else True
        difference = _remove_padding(estimate, axis) - _remove_padding(estimate)
        differences.append(jnp.where(has_next, difference, 0))
    return tuple(differences)


def _sum_products(first: _Field, second: _Field) -> jax.Array:
    return reduce(jnp.add, map(jnp.multiply, first, second, strict=True))


def _compute_update_terms(
    problem: _DenoisingProblem, estimate: jax.Array, is_running: jax.Array
) -> tuple[_Field, jax.Array, jax.Array, jax.Array]:
    """Returns g = ∇u, |g|, τ and the divisor of the update p ← (p − τg) / (1 + τ|g| / weight)."""
    differences = _compute_differences(problem, estimate)
    norm = jnp.sqrt(_sum_products(differences, differences))
    step_size = is_running[:, None, None] / (4 + 2 * problem.coupling)
    return differences, norm, step_size, 1 + step_size / problem.weight * norm


def _update_iterate(
    problem: _DenoisingProblem, iterate: _Iterate, is_running: jax.Array
) -> _Iterate:
    """Returns the next iterate, in which only the running channels change."""
    differences, _, step_size, divisor = _compute_update_terms(
        problem, iterate.estimate, is_running
    )
    pairs = zip(iterate.field, differences, strict=True)
    field = tuple((p - step_size * g) / divisor for p, g in pairs)
    return _Iterate(field, _subtract_divergence(problem.planes, field))


def _run_iteration(problem: _DenoisingProblem, state: _SolverState) -> _SolverState:
    """Applies the stopping rule to each channel, and updates those that keep running."""
    estimate = state.iterate.estimate
    _, norm, _, _ = _compute_update_terms(problem, estimate, state.is_running)
    energies = (_remove_padding(estimate) - problem.planes) ** 2 + problem.weight * norm
    ones = jnp.ones(energies.shape[2], jnp.float32)  # A product sums rows faster than `sum`.
    row_energies = jnp.dot(energies, ones, precision=lax.Precision.HIGHEST)
    change = (row_energies - state.row_energies).sum(1)  # More precise than a difference of totals.
    change = abs(jnp.where(problem.coupling > 0, change.sum(), change))
    iteration = state.iteration + 1
    initial_energy = jnp.where(iteration == 1, change, state.initial_energy)
    is_running = state.is_running & (change > _TOLERANCE * initial_energy)
    is_running &= iteration < _MAX_ITERATIONS
    iterate = _update_iterate(problem, state.iterate, is_running)
    update_counts = state.update_counts + is_running
    return _SolverState(iteration, iterate, update_counts, is_running, initial_energy, row_energies)


def _find_checkpoint(iteration: jax.Array) -> jax.Array:
    """Returns the index of the last of `_CHECKPOINTS` that is at most `iteration`."""
    return jnp.sum(_CHECKPOINTS[1:] <= iteration, dtype=jnp.int32)


def _solve_problem(problem: _DenoisingProblem) -> tuple[jax.Array, _SolverResiduals]:
    """Returns the denoised planes, and the residuals for `_transpose_iterations`."""

    def run_to_next_checkpoint(carry: tuple[_SolverState, _Field]) -> tuple[_SolverState, _Field]:
        state, checkpoints = carry
        index = _find_checkpoint(state.iteration)
        checkpoints = jax.tree.map(
            lambda stack, p: stack.at[index].set(p), checkpoints, state.iterate.field
        )
        end = jnp.asarray(_CHECKPOINTS)[index + 1]
        state = lax.while_loop(
            lambda state: state.is_running.any() & (state.iteration < end),
            partial(_run_iteration, problem),
            state,
        )
        return state, checkpoints

    # Derived from the planes, so that under `shard_map` the carry varies over the same axes.
    make_zeros = partial(jnp.zeros_like, problem.planes)
    channel_zeros = make_zeros(shape=problem.planes.shape[:1])
    row_zeros = make_zeros(shape=problem.planes.shape[:2])
    field = (make_zeros(),) * len(_get_smoothed_axes(problem.planes))
    iterate = _Iterate(field, jnp.pad(problem.planes, (0, 1)))
    state = _SolverState(
        iteration=make_zeros(jnp.int32, ()),
        iterate=iterate,
        update_counts=channel_zeros.astype(jnp.int32),
        is_running=channel_zeros == 0,
        initial_energy=channel_zeros,
        row_energies=row_zeros,
    )
    checkpoints = tuple(make_zeros(shape=(len(_CHECKPOINTS) - 1, *p.shape)) for p in field)
    state, checkpoints = lax.while_loop(
        lambda carry: carry[0].is_running.any(), run_to_next_checkpoint, (state, checkpoints)
    )
    residuals = _SolverResiduals(problem, state.update_counts, checkpoints)
    return _remove_padding(state.iterate.estimate), residuals


def _transpose_iterations(
    residuals: _SolverResiduals, cotangent: jax.Array
) -> tuple[_DenoisingProblem]:
    """Computes the VJP from the last update to the first. `d_x` is the cotangent of x."""
    problem, update_counts, checkpoints = residuals

    def recompute_update(iterate: _Iterate, iteration: jax.Array) -> tuple[_Iterate, _Iterate]:
        """Returns the next iterate, and its field together with the previous estimate."""
        updated = _update_iterate(problem, iterate, iteration < update_counts)
        return updated, _Iterate(updated.field, iterate.estimate)

    def transpose_update(
        cotangents: _Cotangents, inputs: tuple[jax.Array, _Iterate]
    ) -> tuple[_Cotangents, None]:
        iteration, (field, estimate) = inputs
        differences, norm, step_size, divisor = _compute_update_terms(
            problem, estimate, iteration < update_counts
        )
        d_estimate = _subtract_divergence(0, cotangents.differences)
        d_updated = map(
            jnp.add, cotangents.field, _compute_differences(problem, d_estimate), strict=True
        )
        d_field = tuple(p / divisor for p in d_updated)
        norm_factor = _sum_products(d_field, field)
        norm_factor /= problem.weight * jnp.where(norm > 0, norm, jnp.inf)
        pairs = zip(d_field, differences, strict=True)
        d_differences = tuple(-step_size * (p + norm_factor * g) for p, g in pairs)
        d_planes = cotangents.planes + _remove_padding(d_estimate)
        return _Cotangents(d_field, d_differences, d_planes), None

    def transpose_segment(completed_count: jax.Array, cotangents: _Cotangents) -> _Cotangents:
        start = (segment_count - 1 - completed_count) * _SEGMENT_LENGTH
        index = _find_checkpoint(start)
        field = tuple(stack[index] for stack in checkpoints)
        iterate = _Iterate(field, _subtract_divergence(problem.planes, field))
        iterate = lax.fori_loop(
            jnp.asarray(_CHECKPOINTS)[index],
            start,
            lambda iteration, iterate: recompute_update(iterate, iteration)[0],
            iterate,
        )
        iterations = start + jnp.arange(_SEGMENT_LENGTH, dtype=jnp.int32)
        _, history = lax.scan(recompute_update, iterate, iterations)
        return lax.scan(transpose_update, cotangents, (iterations, history), reverse=True)[0]

    segment_count = ceil_div(update_counts.max(), _SEGMENT_LENGTH)
    d_differences = (jnp.zeros_like(cotangent),) * len(checkpoints)
    d_field = _compute_differences(problem, jnp.pad(cotangent, (0, 1)))
    cotangents = _Cotangents(d_field, d_differences, cotangent)
    cotangents = lax.fori_loop(0, segment_count, transpose_segment, cotangents)
    d_scalar = jnp.zeros_like(problem.weight)
    d_planes = cotangents.planes + _remove_padding(_subtract_divergence(0, cotangents.differences))
    return (_DenoisingProblem(d_planes, d_scalar, d_scalar),)


_denoise_planes = jax.custom_vjp(lambda problem: _solve_problem(problem)[0])
_denoise_planes.defvjp(_solve_problem, _transpose_iterations)
