"""Counts distinct values by rounds of hashing, with one thread block for each array."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxrobust.ops.pallas.launch import MAX_BLOCK_SIZE, ArraySpec, launch_kernel
from jaxrobust.ops.pallas.threads import Buffer, ThreadGroup

_MIN_CLUSTER_WORDS = 2**14


def count_distinct_rounded_up(words: jax.Array) -> jax.Array:
    """Returns the number of distinct uint32 `words`, rounded up to a power of 2."""
    is_large = words.size >= _MIN_CLUSTER_WORDS
    table_bits = words.size.bit_length() + 1
    result, _, _ = launch_kernel(
        functools.partial(_count_distinct, table_bits),
        [words],
        [ArraySpec(shape, jnp.int32) for shape in ((), (2**table_bits,), (words.size,))],
        name="count_distinct",
        block_size=MAX_BLOCK_SIZE // 2 if is_large else 128,
        cluster_size=4 if is_large else 1,
    )
    return result


def round_up_to_power_of_two(count: jax.Array) -> jax.Array:
    """Returns the least power of 2 that is at least the int32 `count`."""
    return 1 << (32 - lax.clz(jnp.maximum(count, 1) - 1))


def hash_words(words: jax.Array, seed: jax.Array, bit_count: int) -> jax.Array:
    """Returns `bit_count` hashed bits of each word. Each `seed` gives another odd multiplier."""
    return words * (jnp.uint32(0x9E3779B1) * (2 * seed.astype(jnp.uint32) + 1)) >> (32 - bit_count)


def _count_distinct(
    table_bits: int,
    group: ThreadGroup,
    words: Buffer,
    result: Buffer,
    table: Buffer,
    pending: Buffer,
) -> None:
    """In a round, each pending word writes its index to its slot, and the last writer is counted.

    Words equal to that writer's stop pending. Only written slots are read, so none is cleared.
    """

    def is_undecided(state: tuple[jax.Array, jax.Array]) -> jax.Array:
        count, pending_count = state
        return (count == 0) | (round_up_to_power_of_two(count) < count + pending_count)

    def run_round(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        count, _ = state

        def locate_word(index: jax.Array, in_range: jax.Array) -> tuple[jax.Array, ...]:
            word = group.load(words, index)
            is_pending = in_range & ((count == 0) | (group.load(pending, index) != 0))
            return word, hash_words(word, count, table_bits).astype(jnp.int32), is_pending

        def claim_slot(index: jax.Array, in_range: jax.Array, _: None) -> None:
            slot, is_pending = locate_word(index, in_range)[1:]
            group.store(table, slot, index, is_pending)

        def resolve_word(index: jax.Array, in_range: jax.Array, totals: tuple) -> tuple:
            word, slot, is_pending = locate_word(index, in_range)
            writer = jnp.where(is_pending, group.load(table, slot), index)
            stays_pending = (group.load(words, writer) != word).astype(jnp.int32)
            group.store(pending, index, stays_pending, in_range)
            is_counted = is_pending & (writer == index)
            return totals[0] + is_counted.astype(jnp.int32), totals[1] + stays_pending

        group.for_each(words.size, claim_slot)
        group.synchronize()
        totals: tuple = group.for_each(words.size, resolve_word, (group.broadcast(0),) * 2)
        new_count, pending_count = group.reduce(lax.add, *totals)
        return count + new_count, pending_count

    count, _ = lax.while_loop(is_undecided, run_round, (jnp.int32(0), jnp.int32(0)))
    group.store(result, 0, round_up_to_power_of_two(count), group.thread_index == 0)
