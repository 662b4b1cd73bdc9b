"""Order statistics by radix selection, with one thread block for each rank."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxrobust.ops.pallas.launch import MAX_BLOCK_SIZE, ArraySpec, launch_kernel
from jaxrobust.ops.pallas.threads import WARP_SIZE, Buffer, ThreadGroup, run_loop
from jaxrobust.runtime.batching import ceil_div

_DIGIT_BITS = 8
_DIGIT_COUNT = 1 << _DIGIT_BITS
_HISTOGRAM_SIZE = _DIGIT_COUNT * WARP_SIZE  # One histogram for each lane avoids bank conflicts.
_CONCURRENT_LOADS = 8


def select_keys(keys: jax.Array, ranks: jax.Array) -> jax.Array:
    """Returns `sort(keys)[ranks]`, for a vector of uint32 `keys` and one of valid `ranks`."""
    block_size = MAX_BLOCK_SIZE if keys.size > _HISTOGRAM_SIZE else _DIGIT_COUNT
    (selected,) = launch_kernel(
        _select_key,
        [keys, ranks],
        [ArraySpec(ranks.shape, jnp.uint32)],
        name="select",
        block_size=block_size,
        group_count=ranks.size,
        shared=[ArraySpec((_HISTOGRAM_SIZE,), jnp.int32)],
    )
    return selected


def _select_key(
    group: ThreadGroup, keys: Buffer, ranks: Buffer, selected: Buffer, histogram: Buffer
) -> None:
    """Fixes the key's digits from the highest down, each from a histogram of the candidates."""
    bins_per_thread = _HISTOGRAM_SIZE // group.thread_count
    first_bin = group.thread_index * bins_per_thread
    stride = ceil_div(keys.size, _CONCURRENT_LOADS)

    def select_digit(digit_index: jax.Array, state: tuple) -> tuple:
        prefix, rank = state
        shift = (32 - _DIGIT_BITS * (digit_index + 1)).astype(jnp.uint32)
        for offset in range(0, _HISTOGRAM_SIZE, group.thread_count):
            group.store(histogram, group.thread_index, 0, offset=offset)
        group.synchronize()

        def count_candidates(first: jax.Array, in_range: jax.Array, _: None) -> None:
            indices = [first + stride * step for step in range(_CONCURRENT_LOADS)]
            loaded = [group.load(keys, jnp.minimum(index, keys.size - 1)) for index in indices]
            for index, key in zip(indices, loaded, strict=True):
                is_candidate = (
                    in_range & (index < keys.size) & (key >> shift >> _DIGIT_BITS == prefix)
                )
                digit = ((key >> shift) & (_DIGIT_COUNT - 1)).astype(jnp.int32)
                lane = group.thread_index & (WARP_SIZE - 1)
                group.add_atomically(histogram, digit * WARP_SIZE + lane, 1, is_candidate)

        group.for_each(stride, count_candidates)
        group.synchronize()
        count = sum(group.load(histogram, first_bin, offset) for offset in range(bins_per_thread))

        def select_bit(bit_index: jax.Array, state: tuple) -> tuple:
            digit, smaller_count = state
            trial = digit | (_DIGIT_COUNT // 2 >> bit_index)
            (trial_count,) = group.reduce(
                lax.add, jnp.where(first_bin < trial * WARP_SIZE, count, 0)
            )
            is_set = trial_count <= rank
            return jnp.where(is_set, trial, digit), jnp.where(is_set, trial_count, smaller_count)

        digit, smaller_count = run_loop(_DIGIT_BITS, select_bit, (jnp.int32(0), jnp.int32(0)))
        return prefix << _DIGIT_BITS | digit.astype(jnp.uint32), rank - smaller_count

    start = jnp.uint32(0), group.load(ranks, group.group_index)
    key, _ = run_loop(32 // _DIGIT_BITS, select_digit, start)
    group.store(selected, group.group_index, key, group.thread_index == 0)
