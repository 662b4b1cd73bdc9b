"""Runs chains on an accelerator, in the order that `scheduling` chooses.

Outputs are stored unclipped, and clipped when they are read. The backward pass thus knows where an
output was clipped, and need not run a linear transform again.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrobust.defenses.barrage import stages
from jaxrobust.defenses.barrage.parameter_samplers import BuiltInSampler, sample_block
from jaxrobust.defenses.barrage.scheduling import (
    Tile,
    TransformStage,
    choose_tile_size,
    run_schedule,
)
from jaxrobust.defenses.barrage.stages import Chains, ChainSpec, SearchResults, Surrogates
from jaxrobust.defenses.barrage.transform import Transform
from jaxrobust.ops.gradients import is_in_range

_TYPICAL_CHAIN_LENGTH = 5  # The length is traced, so the tiles are sized for the paper's k.
# A step of one of these is slow even for a single image.
_EXPENSIVE_TRANSFORMS = frozenset({"seam_carving", "total_variation", "wavelet", "nonlocal_means"})

_ForwardState = tuple[jax.Array, SearchResults]


def run_forward(
    spec: ChainSpec, saves_residuals: bool, chains: Chains, images: jax.Array
) -> tuple[jax.Array, jax.Array | None, SearchResults]:
    """Returns the NHWC outputs and, if `saves_residuals`, the history and the search results.

    The history has shape (images, positions + 1, H, W, C), and column p holds the unclipped input
    of position p. Without `saves_residuals`, each transform overwrites a single column.
    """
    column_count = 1 + chains.transform_indices.shape[1] if saves_residuals else 1
    read_keys = _make_key_reader(chains)

    def apply_to_tile(transform: Transform, state: _ForwardState, tile: Tile) -> _ForwardState:
        history, search_results = state
        input_column = tile.positions if saves_residuals else 0
        images = jnp.clip(_read_tile(history, tile.rows, input_column), 0, 1)
        keys = read_keys(transform, tile)
        tile_results = {}
        if (name := transform.name) in search_results:
            search = jax.vmap(functools.partial(stages.run_search, transform))
            tile_results[name] = search(images, keys)
            updated_results = _write_tile(search_results[name], tile_results[name], tile.rows)
            search_results = search_results | {name: updated_results}
        apply = jax.vmap(functools.partial(stages.apply_transform, transform, False))
        outputs = apply(images, keys, tile_results)
        output_column = tile.positions + 1 if saves_residuals else 0
        return _write_tile(history, outputs, tile.rows, output_column), search_results

    history = jnp.zeros_like(images, shape=(len(images), column_count, *images.shape[1:]))
    search_results = stages.allocate_search_results(spec, chains, images) if saves_residuals else {}
    state = history.at[:, 0].set(images), search_results
    forward_stages = make_stages(spec, apply_to_tile, len(images))
    history, search_results = run_schedule(forward_stages, chains.transform_indices, state)
    if not saves_residuals:
        return jnp.clip(history[:, 0], 0, 1), None, search_results
    outputs = history[jnp.arange(len(images)), chains.lengths]
    return jnp.clip(outputs, 0, 1), history, search_results


def run_backward(
    spec: ChainSpec,
    surrogates: Surrogates,
    chains: Chains,
    history: jax.Array,
    search_results: SearchResults,
    cotangents: jax.Array,
) -> jax.Array:
    """Returns the images' cotangents, given the `history` and `search_results` of `run_forward`."""
    read_keys = _make_key_reader(chains)

    def pull_back_tile(transform: Transform, cotangents: jax.Array, tile: Tile) -> jax.Array:
        images, outputs = (_read_tile(history, tile.rows, tile.positions + x) for x in (0, 1))
        output_cotangents = _read_tile(cotangents, tile.rows)
        surrogate = surrogates.get(transform.name)
        if surrogate is None:
            output_cotangents = jnp.where(is_in_range(outputs), output_cotangents, 0)
        tile_results = jax.tree.map(lambda x: _read_tile(x, tile.rows), search_results)
        pull_back = functools.partial(stages.pull_back_transform, transform, False, surrogate)
        input_cotangents = jax.vmap(pull_back)(
            output_cotangents, jnp.clip(images, 0, 1), read_keys(transform, tile), tile_results
        )
        return _write_tile(cotangents, input_cotangents, tile.rows)

    backward_stages = make_stages(spec, pull_back_tile, len(history))
    return run_schedule(backward_stages, chains.transform_indices, cotangents, reverse=True)


def make_stages[State](
    spec: ChainSpec, apply: Callable[[Transform, State, Tile], State], image_count: int
) -> list[TransformStage[State]]:
    """Returns a stage that calls `apply` for each transform, sized for `image_count` images."""
    group_count = len({transform.group for transform in spec.transforms})
    chain_length = min(_TYPICAL_CHAIN_LENGTH, group_count)
    transform_stages = []
    for transform, probability in zip(spec.transforms, spec.get_probabilities(), strict=True):
        is_expensive = transform.name in _EXPENSIVE_TRANSFORMS
        expected_count = image_count * chain_length * probability
        tile_size = spec.tile_size or choose_tile_size(expected_count, is_expensive)
        apply_to_tile = functools.partial(apply, transform)
        transform_stages.append(
            TransformStage(apply_to_tile, min(tile_size, image_count), is_expensive)
        )
    return transform_stages


def _make_key_reader(chains: Chains) -> Callable[[Transform, Tile], Any]:
    """Returns a function that gives a tile's keys, or their blocks for a built-in transform."""
    blocks = jax.vmap(jax.vmap(sample_block))(chains.keys)

    def read_keys(transform: Transform, tile: Tile) -> Any:
        keys = blocks if isinstance(transform.draw, BuiltInSampler) else chains.keys
        rows = jnp.minimum(tile.rows, len(chains.keys) - 1)
        return jax.tree.map(lambda x: x[rows, tile.positions], keys)

    return read_keys


def _read_tile(array: jax.Array, *indices: Any) -> jax.Array:
    """Returns `array[indices]`. Padding reads as zeros, on which iterative transforms stop."""
    return array.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _write_tile(array: jax.Array, values: jax.Array, *indices: Any) -> jax.Array:
    """Returns `array` with `values` at `indices`. The values of padding are dropped."""
    return array.at[indices].set(
        values, mode="drop", unique_indices=True, wrap_negative_indices=False
    )
