"""Runs chains one position at a time: on a CPU, and wherever a transform runs on the host."""

import functools
import math

import jax
import jax.numpy as jnp

from jaxrobust.defenses.barrage import stages
from jaxrobust.defenses.barrage.host_callbacks import run_on_host
from jaxrobust.defenses.barrage.routing import Branch, route_rows
from jaxrobust.defenses.barrage.stages import Chains, ChainSpec, SearchResults, Surrogates
from jaxrobust.defenses.barrage.transform import Transform

_ForwardState = tuple[jax.Array, jax.Array | None, SearchResults]


def choose_tile_sizes(spec: ChainSpec, image_count: int) -> list[int]:
    """Returns the number of images that each transform processes together.

    A CPU gains nothing from batching. On an accelerator, both tiles and padding cost time, so a
    tile holds all of its transform's images with probability 0.9, but at most 1/8 of the batch.
    """
    if spec.tile_size or not spec.is_batched:
        return [min(spec.tile_size or 1, image_count)] * len(spec.transforms)
    means = (image_count * probability for probability in spec.get_probabilities())
    return [math.ceil(min(mean + 1.3 * math.sqrt(mean), image_count / 8)) for mean in means]


def run_forward(
    spec: ChainSpec, saves_residuals: bool, chains: Chains, images: jax.Array
) -> _ForwardState:
    """Returns the NHWC outputs and, if `saves_residuals`, the history and the search results.

    The history holds the input of each position, with shape (images, positions, H, W, C).
    """
    host_transforms: list[Transform | None] = []
    device_branches: list[Branch | None] = []
    for transform, is_hosted in zip(spec.transforms, spec.hosted, strict=True):
        host_transforms.append(transform if is_hosted else None)
        branch = functools.partial(stages.apply_transform, transform, True)
        device_branches.append(None if is_hosted else branch)
    tile_sizes = choose_tile_sizes(spec, len(images))

    def run_position(position: jax.Array, state: _ForwardState) -> _ForwardState:
        images, history, search_results = state
        if history is not None:
            history = history.at[:, position].set(images)
        indices, keys = (array[:, position] for array in chains)
        # A chain holds a transform at most once, so one search result for each image suffices.
        for name, results in search_results.items():
            branches = [_make_search_branch(x) if x.name == name else None for x in spec.transforms]
            search_results[name] = route_rows(branches, indices, tile_sizes, results, images, keys)
        images = route_rows(device_branches, indices, tile_sizes, images, keys, search_results)
        return run_on_host(host_transforms, indices, images, keys), history, search_results

    state: _ForwardState = images, None, {}
    if saves_residuals:
        history = jnp.zeros_like(images, shape=chains.transform_indices.shape + images.shape[1:])
        state = images, history, stages.allocate_search_results(spec, chains, images)
    return jax.lax.fori_loop(0, chains.lengths.max(), run_position, state)


def run_backward(
    spec: ChainSpec,
    surrogates: Surrogates,
    chains: Chains,
    history: jax.Array,
    search_results: SearchResults,
    cotangents: jax.Array,
) -> jax.Array:
    """Returns the images' cotangents, given the `history` and `search_results` of `run_forward`."""
    tile_sizes = choose_tile_sizes(spec, len(history))
    max_length = chains.lengths.max()
    branches = [
        functools.partial(stages.pull_back_transform, x, True, surrogates.get(x.name))
        for x in spec.transforms
    ]

    def pull_back_position(step: jax.Array, cotangents: jax.Array) -> jax.Array:
        indices, keys, images = (array[:, max_length - 1 - step] for array in (*chains, history))
        return route_rows(branches, indices, tile_sizes, cotangents, images, keys, search_results)

    return jax.lax.fori_loop(0, max_length, pull_back_position, cotangents)


def _make_search_branch(transform: Transform) -> Branch:
    return lambda _previous_result, image, key: stages.run_search(transform, image, key)
