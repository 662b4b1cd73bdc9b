"""Pads rows to batches of one size, so that any number of rows needs one compilation."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxrobust.runtime.rng import KEY_IMPLEMENTATION, derive_sample_key

_KEY_BATCH_SIZE = 256


def ceil_div[Integer: (int, jax.Array)](numerator: Integer, denominator: int) -> Integer:
    """Returns the quotient of two integers, rounded up."""
    return -(-numerator // denominator)


def round_up_to_power_of_two(value: int) -> int:
    """Returns the smallest power of two that is at least `value`, a positive integer."""
    return 1 << (value - 1).bit_length()


def round_down_to_power_of_two(value: int) -> int:
    """Returns the largest power of two that is at most `value`, a positive integer."""
    return 1 << (value.bit_length() - 1)


def iterate_padded_indices(row_count: int, batch_size: int) -> Iterator[np.ndarray]:
    """Yields the `batch_size` row indices of each batch. The last index repeats as padding."""
    for start in range(0, row_count, batch_size):
        yield np.minimum(start + np.arange(batch_size), row_count - 1)


def stack_padded_batches(rows: np.ndarray, batch_size: int) -> np.ndarray:
    """Returns `rows` with shape (batches, batch_size, ...). The last row repeats as padding."""
    return rows[np.stack(list(iterate_padded_indices(len(rows), batch_size)))]


def map_in_batches(function: Callable, batch_size: int, *arrays: np.ndarray) -> np.ndarray:
    """Returns `function(*arrays)` on the host, computed in padded batches.

    Args:
        function: Takes `batch_size` rows of each array, and returns one array with as many rows.
        batch_size: The number of rows in every call.
        *arrays: Arrays with the same positive length.
    """
    row_count = len(arrays[0])
    outputs = [
        function(*(array[indices] for array in arrays))
        for indices in iterate_padded_indices(row_count, batch_size)
    ]
    return np.concatenate(jax.device_get(outputs))[:row_count]


def take_rows[Tree](batch: Tree, indices: np.ndarray) -> Tree:
    """Returns `leaf[indices]` for each leaf but the scalars. It compiles no gather.

    Args:
        batch: An array or a pytree of arrays, which may hold random keys.
        indices: Indices into the leading axis.
    """

    def take_leaf_rows(leaf: Any) -> Any:
        if not leaf.ndim:
            return leaf
        if not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return np.asarray(leaf)[indices]
        key_data = np.asarray(jax.random.key_data(leaf))[indices]
        return jax.random.wrap_key_data(jax.device_put(key_data), impl=jax.random.key_impl(leaf))

    return jax.tree.map(take_leaf_rows, batch)


def derive_image_keys(
    key: jax.Array, stream: int, ids: np.ndarray, step: int, sample_indices: np.ndarray | int = 0
) -> jax.Array:
    """Returns `derive_sample_key` for each image, with shape (images,).

    Args:
        key: A result of `make_root_key`.
        stream: An `RngStream`.
        ids: The image ids, with shape (images,).
        step: The step within the stream.
        sample_indices: One sample index, or one for each image.
    """
    counters = np.stack(np.broadcast_arrays(stream, ids, step, sample_indices), 1).astype(np.int32)
    key_data = map_in_batches(lambda rows: _derive_key_data(key, rows), _KEY_BATCH_SIZE, counters)
    return jax.random.wrap_key_data(jax.device_put(key_data), impl=KEY_IMPLEMENTATION)


@jax.jit
def _derive_key_data(key: jax.Array, counters: jax.Array) -> jax.Array:
    return jax.random.key_data(jax.vmap(lambda row: derive_sample_key(key, *row))(counters))
