"""Runs an iterative update on many histograms, with one thread for each bin."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxrobust.ops.pallas.launch import ArraySpec, launch_kernel
from jaxrobust.ops.pallas.threads import Buffer, ThreadGroup


def map_histograms(
    update: Callable[..., jax.Array], counts: jax.Array, parameters: jax.Array
) -> jax.Array:
    """Returns `update(count, parameter, bin_index, sum_bins)` for each row of the int32 `counts`.

    `parameters` has one scalar for each row. `update` must be elementwise but for its calls of
    `sum_bins`, which sums a value over the row. The number of bins must be a multiple of 128.
    """

    def update_bin(group: ThreadGroup, counts: Buffer, parameter: Buffer, result: Buffer) -> None:
        def sum_bins(value: jax.Array) -> jax.Array:
            return group.reduce(lax.add, value.astype(jnp.int32))[0]

        index = group.thread_index
        count = update(group.load(counts, index), group.load(parameter, 0), index, sum_bins)
        group.store(result, index, count)

    def update_row(*inputs: jax.Array) -> jax.Array:
        outputs = [ArraySpec(counts.shape[1:], jnp.int32)]
        return launch_kernel(
            update_bin, inputs, outputs, name="histogram", block_size=counts.shape[1]
        )[0]

    return jax.vmap(update_row)(counts, parameters)
