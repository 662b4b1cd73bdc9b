"""Counts distinct values by hashing, without a sort."""

import jax
import jax.numpy as jnp

from jaxrobust.ops.pallas import distinct as kernel
from jaxrobust.ops.pallas.verification import KernelCheck

type _CountState = tuple[jax.Array, jax.Array]  # The uncounted words, and the count so far.


def count_distinct_magnitudes(values: jax.Array) -> jax.Array:
    """Returns the exact number of distinct |`values`|, rounded up to a power of 2.

    A round writes the uncounted float32 values into a hash table, and counts those that were not
    overwritten. It is the last if the others are too few to exceed the next power of 2.
    """
    words = jax.lax.bitcast_convert_type(abs(values), jnp.uint32).ravel()
    if _KERNEL.is_enabled(words.shape):
        return kernel.count_distinct_rounded_up(words)
    table_bits = words.size.bit_length() + 1
    empty = jnp.uint32(2**32 - 1)  # No magnitude has its sign bit set.

    def is_undecided(state: _CountState) -> jax.Array:
        words, count = state
        rounded_count = kernel.round_up_to_power_of_two(count)
        return rounded_count < count + (words != empty).sum(dtype=jnp.int32)

    def run_round(state: _CountState) -> _CountState:
        words, count = state
        slots = jnp.where(
            words == empty, 2**table_bits, kernel.hash_words(words, count, table_bits)
        )
        table = jnp.full(2**table_bits + 1, empty).at[slots].set(words, mode="promise_in_bounds")
        is_counted = table.at[slots].get(mode="promise_in_bounds") == words
        return jnp.where(is_counted, empty, words), count + (table != empty).sum(dtype=jnp.int32)

    initial_count = jnp.zeros_like(words[0], jnp.int32)
    _, count = jax.lax.while_loop(is_undecided, run_round, (words, initial_count))
    return kernel.round_up_to_power_of_two(count)


def _probe_distinct_count(image: jax.Array) -> jax.Array:
    """Counts 2ⁿ and 2ⁿ + 1 distinct values, in arrays of the size of `image`."""
    power = 1 << (image.size // 2).bit_length()
    values = (jnp.arange(image.size) % jnp.array([[power], [power + 1]])).astype(jnp.float32)
    return jax.vmap(count_distinct_magnitudes)(values).astype(jnp.float32)


_KERNEL = KernelCheck("distinct count", _probe_distinct_count)
