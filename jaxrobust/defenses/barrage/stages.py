"""What both executors of chains use: their inputs, and one transform of one image."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrobust.defenses.barrage.transform import Transform
from jaxrobust.defenses.surrogate import Surrogate
from jaxrobust.runtime.backend import get_profile
from jaxrobust.runtime.cpu_convolutions import with_fast_convolutions

Surrogates = Mapping[str, Surrogate]  # By the name of the transform.
SearchResults = dict[str, jax.Array]  # The results of `Transform.search`, likewise.


@dataclasses.dataclass(frozen=True)
class ChainSpec:
    """The static arguments of `run_chains`, which determine the compiled program.

    Attributes:
        transforms: The transforms that `Chains.transform_indices` refers to.
        backend: "host" prefers a transform's host implementation, and "device" its JAX one.
        has_identity_gradient: Whether the backward pass skips all transforms. If not, it uses a
            transform's surrogate where one is given, and otherwise its JAX implementation.
        tile_size: The number of images that a transform processes together. None chooses it for
            the device.
        is_batched: The backend profile's `batches_transforms`, fixed for both passes.
    """

    transforms: tuple[Transform, ...]
    backend: str
    has_identity_gradient: bool
    tile_size: int | None
    is_batched: bool = dataclasses.field(default_factory=lambda: get_profile().batches_transforms)

    @property
    def hosted(self) -> list[bool]:
        """For each transform, whether it runs on the host."""
        prefers_host = self.backend == "host"
        return [x.device is None or (prefers_host and x.host is not None) for x in self.transforms]

    def get_probabilities(self) -> list[float]:
        """Returns the probability of each transform at any one position of a chain."""
        groups = [transform.group for transform in self.transforms]
        return [1 / len(set(groups)) / groups.count(group) for group in groups]


class Chains(NamedTuple):
    """The chains of a batch. Both arrays have shape (images, positions).

    Attributes:
        transform_indices: Indices into `ChainSpec.transforms`, then -1 after the end of the chain.
        keys: The PRNG keys of the transforms' parameters.
    """

    transform_indices: jax.Array
    keys: jax.Array

    @property
    def lengths(self) -> jax.Array:
        """The number of transforms in each chain, with shape (images,)."""
        return (self.transform_indices >= 0).sum(1, jnp.int32)


def allocate_search_results(spec: ChainSpec, chains: Chains, images: jax.Array) -> SearchResults:
    """Returns a row of zeros for each image, for each search that runs on the device."""
    search_results = {}
    for transform, is_hosted in zip(spec.transforms, spec.hosted, strict=True):
        if transform.search and not is_hosted:
            search = functools.partial(run_search, transform)
            row = jax.eval_shape(search, images[0], chains.keys[0, 0])
            shape = (len(images), *row.shape)
            search_results[transform.name] = jnp.zeros_like(images, row.dtype, shape)
    return search_results


# The functions below are jitted so that a transform is traced once for each image shape, not for
# each batch size. Their `key` is a PRNG key or, for a built-in transform, that key's `RandomBlock`.
@jax.jit(static_argnums=0)
def run_search(transform: Transform, image: jax.Array, key: jax.Array) -> jax.Array:
    """Returns the result of `transform.search` for one HWC image."""
    return transform.find(image, transform.parameters(key, image.shape))


@jax.jit(static_argnums=(0, 1))
def apply_transform(
    transform: Transform,
    clip: bool,
    image: jax.Array,
    key: jax.Array,
    search_results: SearchResults,
) -> jax.Array:
    """Returns one transformed HWC image, clipped to [0, 1] if `clip`."""
    apply = transform.on_device if clip else transform.apply_unclipped
    return apply(image, transform.parameters(key, image.shape), search_results.get(transform.name))


@jax.jit(static_argnums=(0, 1))
@with_fast_convolutions
def pull_back_transform(
    transform: Transform,
    clip: bool,
    surrogate: Surrogate | None,
    cotangent: jax.Array,
    image: jax.Array,
    key: jax.Array,
    search_results: SearchResults,
) -> jax.Array:
    """Returns the cotangent of `image` under `surrogate`, or else under `apply_transform`."""
    apply: Callable[..., jax.Array] = transform.on_device if clip else transform.apply_unclipped
    parameters = transform.parameters(key, image.shape)

    def compute_output(image: jax.Array) -> jax.Array:
        if surrogate is not None:
            return surrogate(image, parameters)
        return apply(image, parameters, search_results.get(transform.name))

    _, pull_back = jax.vjp(compute_output, image)
    return pull_back(cotangent)[0]
