"""Applies a batch's chains of transforms, with a custom reverse-mode derivative.

The backward pass runs each transform again on its stored input, so the residuals are only those
inputs and the results of `Transform.search`.
"""

import functools
from types import ModuleType

import jax

from jaxrobust.defenses.barrage import by_position, by_schedule
from jaxrobust.defenses.barrage.routing import merge_vmap
from jaxrobust.defenses.barrage.stages import Chains, ChainSpec, Surrogates
from jaxrobust.runtime.sharding import match_varying_axes


def run_chains(
    spec: ChainSpec, surrogates: Surrogates, chains: Chains, images: jax.Array
) -> jax.Array:
    """Returns each image after its chain. Only `images` is differentiable, in reverse mode.

    Args:
        spec: The transforms and how to run them.
        surrogates: The networks whose gradients replace those of their transforms.
        chains: One chain for each image.
        images: Float32 NHWC images in [0, 1].
    """
    # Under shard_map, loops need the chains and the images to vary over the same mesh axes.
    transform_indices = match_varying_axes(chains.transform_indices, images)
    images = match_varying_axes(images, transform_indices)
    return _run_differentiably(spec, surrogates, Chains(transform_indices, chains.keys), images)


def _choose_executor(spec: ChainSpec) -> ModuleType:
    """Returns the module whose `run_forward` and `run_backward` suit `spec`."""
    # Host transforms use one callback for each position, so they need routing by position.
    return by_schedule if spec.is_batched and not any(spec.hosted) else by_position


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run_differentiably(
    spec: ChainSpec, surrogates: Surrogates, chains: Chains, images: jax.Array
) -> jax.Array:
    return _run_forward(spec, chains, images, saves_residuals=False)[0]


def _run_forward(
    spec: ChainSpec, chains: Chains, images: jax.Array, saves_residuals: bool
) -> tuple:
    run_forward = _choose_executor(spec).run_forward
    run_merged = merge_vmap(lambda _, batch: run_forward(spec, saves_residuals, *batch))
    return run_merged(None, (chains, images))


def _run_with_residuals(
    spec: ChainSpec, surrogates: Surrogates, chains: Chains, images: jax.Array
) -> tuple[jax.Array, tuple]:
    saves_residuals = not spec.has_identity_gradient
    outputs, history, search_results = _run_forward(spec, chains, images, saves_residuals)
    return outputs, (surrogates, chains, history, search_results)


def _run_backward(spec: ChainSpec, residuals: tuple, cotangents: jax.Array) -> tuple:
    if spec.has_identity_gradient:
        return None, None, cotangents
    surrogates, *batched_residuals = residuals
    run_backward = _choose_executor(spec).run_backward
    run_merged = merge_vmap(lambda surrogates, batch: run_backward(spec, surrogates, *batch))
    return None, None, run_merged(surrogates, (*batched_residuals, cotangents))


_run_differentiably.defvjp(_run_with_residuals, _run_backward)
