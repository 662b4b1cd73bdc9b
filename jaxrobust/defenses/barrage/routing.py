"""Applies a different function to each row of a batch, at the cost of that function alone."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxrobust.errors import InputError
from jaxrobust.runtime.batching import ceil_div

Branch = Callable[..., jax.Array]


def route_rows(
    branches: Sequence[Branch | None],
    branch_indices: jax.Array,
    tile_sizes: Sequence[int],
    values: jax.Array,
    *arguments: Any,
) -> jax.Array:
    """Returns `branches[branch_indices[i]](values[i], *(x[i] for x in arguments))` for each row i.

    A vmapped `switch` would run every branch on every row. Instead the rows are grouped by branch,
    as in a mixture of experts, and a loop runs a single branch on each tile of rows.

    Args:
        branches: Functions of one row, which return the shape and dtype of a row of `values`.
        branch_indices: Shape (rows,). A row keeps its value, at no cost, if its index is negative
            or its branch is None.
        tile_sizes: For each branch, the number of rows that it processes together.
        values: The first argument of the branches, with a leading axis over the rows.
        *arguments: Their other arguments: pytrees with the same leading axis.
    """
    for tile_size in sorted(set(tile_sizes)):
        branches_by_index = {
            index: branch
            for index, branch in enumerate(branches)
            if branch is not None and tile_sizes[index] == tile_size
        }
        if branches_by_index:
            values = _route_tiles(branches_by_index, branch_indices, tile_size, values, arguments)
    return values


def _route_tiles(
    branches_by_index: dict[int, Branch],
    branch_indices: jax.Array,
    tile_size: int,
    values: jax.Array,
    arguments: Sequence[Any],
) -> jax.Array:
    """Returns the result of `route_rows` for branches that all have the same `tile_size`."""
    tile_functions = [_vectorize_branch(x, tile_size) for x in branches_by_index.values()]
    is_selected = branch_indices == jnp.array(list(branches_by_index))[:, None]
    row_counts = is_selected.sum(1)
    sort_keys = jnp.where(is_selected.any(0), branch_indices, max(branches_by_index) + 1)
    sorted_rows = jnp.argsort(sort_keys)
    tile_counts = ceil_div(row_counts, tile_size)
    tile_ends = tile_counts.cumsum()
    row_ends = row_counts.cumsum()

    def run_tile(tile_index: jax.Array, values: jax.Array) -> jax.Array:
        branch = (tile_index >= tile_ends).sum()
        branch_start = (row_ends - row_counts)[branch]
        tile_start = branch_start + tile_size * (tile_index - (tile_ends - tile_counts)[branch])
        positions = tile_start + jnp.arange(tile_size)
        # A branch's last tile is padded with copies of its last row, whose results are dropped.
        rows = sorted_rows[jnp.minimum(positions, row_ends[branch] - 1)]
        operands = jax.tree.map(lambda x: x[rows], (values, *arguments))
        results = jax.lax.switch(branch, tile_functions, *operands)
        target_rows = jnp.where(positions < row_ends[branch], rows, len(values))
        return values.at[target_rows].set(results, mode="drop")

    return jax.lax.fori_loop(0, tile_ends[-1], run_tile, values)


def _vectorize_branch(branch: Branch, tile_size: int) -> Branch:
    if tile_size > 1:
        return jax.vmap(branch)
    # Without vmap, the conditionals and loops inside the branch also skip unneeded work.
    return lambda *operands: branch(*jax.tree.map(lambda x: x[0], operands))[None]


def merge_vmap(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Returns `function` with a `vmap` rule that merges the mapped axis into the batch axis.

    The default rule would map the loop of `route_rows`, and so run every branch on every row.

    Args:
        function: A function `(shared, batch)`. The leaves of `batch` and of the result must have
            the batch as their first axis. `shared` cannot be mapped.
    """
    merged_function = jax.custom_batching.custom_vmap(function)

    @merged_function.def_vmap
    def apply_to_merged_batch(
        axis_size: int, is_mapped: list[Any], shared: Any, batch: Any
    ) -> tuple[Any, Any]:
        is_shared_mapped, is_batch_mapped = is_mapped
        if any(jax.tree.leaves(is_shared_mapped)):
            raise InputError("A barrage can be vmapped over keys and images, not over surrogates.")
        merge_axes = functools.partial(_merge_mapped_axis, axis_size)
        result = merged_function(shared, jax.tree.map(merge_axes, is_batch_mapped, batch))
        result = jax.tree.map(lambda x: x.reshape(axis_size, -1, *x.shape[1:]), result)
        return result, jax.tree.map(lambda _: True, result)

    return merged_function


def _merge_mapped_axis(axis_size: int, is_mapped: bool, array: jax.Array) -> jax.Array:
    if not is_mapped:
        array = jnp.broadcast_to(array, (axis_size, *array.shape))
    return array.reshape(-1, *array.shape[2:])
