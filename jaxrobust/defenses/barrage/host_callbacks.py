"""Runs the host implementations of transforms from inside a compiled program."""

import functools
import operator
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from jaxrobust.defenses.barrage.transform import Parameters, Transform, is_prng_key


def run_on_host(
    transforms: Sequence[Transform | None],
    transform_indices: jax.Array,
    images: jax.Array,
    keys: jax.Array,
) -> jax.Array:
    """Returns each image after its transform's host implementation, from one threaded callback.

    Args:
        transforms: The transforms, with None for those that do not run on the host.
        transform_indices: Shape (images,). An image is unchanged if its index is negative or its
            transform is None.
        images: Float32 NHWC images.
        keys: The PRNG key of each image's parameters.
    """
    host_transforms = {index: x for index, x in enumerate(transforms) if x is not None}
    if not host_transforms:
        return images
    is_hosted = jnp.isin(transform_indices, jnp.array(list(host_transforms)))

    def call_host() -> jax.Array:
        parameters = {
            index: jax.vmap(functools.partial(transform.parameters, shape=images.shape[1:]))(keys)
            for index, transform in host_transforms.items()
        }
        callback = functools.partial(_apply_host_transforms, host_transforms)

        def write_outputs(_context: Any, output_buffer: Any, *arguments: Any) -> None:
            np.copyto(np.asarray(output_buffer), callback(*arguments))

        output_shape = jax.ShapeDtypeStruct(images.shape, images.dtype)
        outputs = jax.lax.platform_dependent(
            transform_indices,
            images,
            convert_keys_to_bits(parameters),
            # On a CPU, pure_callback copies large arguments on the threads that it is blocking,
            # and deadlocks when there are as many devices as cores.
            cpu=buffer_callback(write_outputs, output_shape),
            default=functools.partial(jax.pure_callback, callback, output_shape),
        )
        # This also tells shard_map that the result differs between devices.
        return jnp.where(is_hosted[:, None, None, None], outputs, images)

    return jax.lax.cond(is_hosted.any(), call_host, lambda: images)


def convert_keys_to_bits(parameters: Any) -> Any:
    """Returns the pytree `parameters` with each PRNG key as uint32 data, which can seed NumPy."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_prng_key(x) else x, parameters)


def _apply_host_transforms(
    transforms: dict[int, Transform],
    transform_indices: Any,
    images: Any,
    parameters: dict[int, Parameters],
) -> np.ndarray:
    """Returns the transformed NHWC images. Both dicts are keyed by the transform's index."""
    transform_indices, outputs, parameters = jax.tree.map(
        lambda x: np.asarray(x).copy(), (transform_indices, images, parameters)
    )

    def transform_row(row: int) -> None:
        index = transform_indices[row]
        row_parameters = jax.tree.map(operator.itemgetter(row), parameters[index])
        outputs[row] = transforms[index].on_host(outputs[row], row_parameters)

    rows = np.flatnonzero(np.isin(transform_indices, list(transforms)))
    with ThreadPoolExecutor(os.process_cpu_count()) as thread_pool:
        list(thread_pool.map(transform_row, rows))
    return outputs
