"""Operators that select or replace elements by index."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.models.importers.onnx.operators.base import (
    Array,
    Operator,
    get_namespace,
    is_floating,
    list_integers,
    require_supported,
)

# By ONNX's `reduction`, the method of `jax.Array.at`.
_SCATTER_METHODS = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}


def _slice_axes(
    x: Array, starts: Array, ends: Array, axes: Array = None, steps: Array = None
) -> Array:
    starts = list_integers(starts)
    axes = range(len(starts)) if axes is None else list_integers(axes)
    steps = [1] * len(starts) if steps is None else list_integers(steps)
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, list_integers(ends), steps, strict=True):
        length = x.shape[axis]
        # Unlike Python, ONNX starts a backward slice at index 0 if `start` precedes it.
        start = max(-length, min(start, length))
        index[axis] = slice(start, max(-length - 1, min(end, length)), step)
    return x[tuple(index)]


def _gather_along_axis(x: Array, indices: Array, *, axis: int = 0) -> Array:
    if isinstance(x, jax.Array) and isinstance(indices, np.ndarray) and indices.ndim == 0:
        return jax.lax.index_in_dim(x, int(indices), axis, keepdims=False)
    return get_namespace(x, indices).take(x, indices, axis)


def _make_element_index(indices: Array, axis: int) -> tuple[Array, ...]:
    """Returns the index that has `indices` along `axis`, and their own positions elsewhere."""
    index = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return tuple(index)


def _gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return get_namespace(x, indices).asarray(x)[_make_element_index(indices, axis)]


def _gather_slices(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    xp = get_namespace(x, indices)
    batch_index = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return xp.asarray(x)[(*batch_index, *xp.moveaxis(indices, -1, 0))]


def _scatter_updates(x: Array, index: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    if reduction == "mean":  # The original value is one of the terms.
        sums = _scatter_updates(x, index, updates, "add")
        counts = jnp.ones_like(x).at[index].add(1)
        return sums / counts if is_floating(x) else sums // counts
    require_supported("reduction", reduction, _SCATTER_METHODS)
    if reduction == "none" and get_namespace(x, updates, *index) is np:
        result = x.copy()
        result[index] = updates
        return result
    return getattr(jnp.asarray(x).at[index], _SCATTER_METHODS[reduction])(updates)


def _scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Array:
    return _scatter_updates(x, _make_element_index(indices, axis), updates, reduction)


def _scatter_slices(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    return _scatter_updates(
        x, tuple(get_namespace(indices).moveaxis(indices, -1, 0)), updates, reduction
    )


def _keep_triangle(x: Array, diagonal: Array = None, *, upper: int = 1) -> Array:
    xp = get_namespace(x)
    return (xp.triu if upper else xp.tril)(x, 0 if diagonal is None else diagonal.item())


OPERATORS = {
    "Gather": Operator(_gather_along_axis),
    "GatherElements": Operator(_gather_elements),
    "GatherND": Operator(_gather_slices),
    "ScatterElements": Operator(_scatter_elements),
    "ScatterND": Operator(_scatter_slices),
    "Slice": Operator(_slice_axes, (1, 2, 3, 4)),
    "Trilu": Operator(_keep_triangle, (1,)),
}
