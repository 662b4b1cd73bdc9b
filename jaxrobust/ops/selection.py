"""Order statistics by radix selection, which is many times faster than XLA's sort on a CPU."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxrobust.ops.pallas.selection import select_keys
from jaxrobust.ops.pallas.verification import KernelCheck

_ALL_BITS = np.uint32(0xFFFFFFFF)
_SIGN_BIT = np.uint32(0x80000000)
_KERNEL = KernelCheck(
    "order statistic", lambda x: select_order_statistic(x, np.arange(4) * len(x) // 3)
)

# The bitset of candidates, the rank among them, and the selected key's high bits.
type _SelectionState = tuple[jax.Array, jax.Array, jax.Array]


def select_order_statistic(values: jax.Array, rank: ArrayLike) -> jax.Array:
    """Returns exactly the element at index `rank` of the sorted last axis. It has no gradient.

    Args:
        values: float32, with shape (..., n).
        rank: Integers that broadcast against `values.shape[:-1]`. They may be traced, and are
            clamped to [0, n − 1].
    """
    bits = lax.bitcast_convert_type(lax.stop_gradient(values), jnp.uint32)
    keys = jnp.where(bits < _SIGN_BIT, bits | _SIGN_BIT, ~bits)  # They sort like the floats.
    rank = jnp.clip(jnp.asarray(rank, jnp.int32), 0, values.shape[-1] - 1)
    uses_kernel = _KERNEL.is_enabled(keys.shape[-1:])
    selected = (_select_with_kernel if uses_kernel else _select_by_bit_planes)(keys, rank)
    bits = jnp.where(selected < _SIGN_BIT, ~selected, selected ^ _SIGN_BIT)
    return lax.bitcast_convert_type(bits, jnp.float32)


def _select_with_kernel(keys: jax.Array, rank: jax.Array) -> jax.Array:
    shape = jnp.broadcast_shapes(rank.shape, keys.shape[:-1])
    row_shape = shape[len(shape) + 1 - keys.ndim :]
    rows = jnp.broadcast_to(keys, (*row_shape, keys.shape[-1])).reshape(-1, keys.shape[-1])
    ranks = jnp.broadcast_to(rank, shape).reshape(-1, math.prod(row_shape))
    return jax.vmap(select_keys, (0, 1), 1)(rows, ranks).reshape(shape)


def _select_by_bit_planes(keys: jax.Array, rank: jax.Array) -> jax.Array:
    """Fixes the key's bits from the highest down, each by counting the candidates with a 0 bit."""
    planes = _transpose_to_bit_planes(keys)

    def select_bit(state: _SelectionState, plane: jax.Array) -> tuple[_SelectionState, None]:
        candidates, rank, prefix = state
        zero_count = lax.population_count(candidates & ~plane).sum(-1, jnp.int32)
        is_set = rank >= zero_count
        candidates &= jnp.where(is_set[..., None], plane, ~plane)
        return (candidates, jnp.where(is_set, rank - zero_count, rank), 2 * prefix + is_set), None

    rank += jnp.zeros_like(keys[..., 0], jnp.int32)  # Broadcasts to the shape of the result.
    prefix = jnp.zeros_like(rank, jnp.uint32)
    candidates = jnp.repeat(~prefix[..., None], planes.shape[-1], -1)
    (_, _, selected), _ = lax.scan(select_bit, (candidates, rank, prefix), planes, reverse=True)
    return selected


def _transpose_to_bit_planes(keys: jax.Array) -> jax.Array:
    """Transposes blocks of 32 × 32 bits, so that plane b packs bit b of every key, 32 to a word.

    Shape (..., n) becomes (32, ..., ceil(n / 32)). The padding sorts last.
    """
    *batch_shape, key_count = keys.shape
    padding = [(0, 0)] * len(batch_shape) + [(0, -key_count % 32)]
    keys = jnp.pad(keys, padding, constant_values=_ALL_BITS)
    words = jnp.moveaxis(keys.reshape(*batch_shape, 32, -1), -2, 0)

    def swap_bits(words: jax.Array, shift: jax.Array) -> tuple[jax.Array, None]:
        mask = _ALL_BITS // ((1 << shift) + 1)  # Alternating runs of `shift` ones and zeros.
        low = words[:16, None]
        high = words[16:, None]
        delta = ((low >> shift) ^ high) & mask
        is_even = jnp.arange(2)[:, None] == 0
        return jnp.where(is_even, low ^ (delta << shift), high ^ delta).reshape(32, -1), None

    shifts = 16 >> jnp.arange(5, dtype=jnp.uint32)
    return lax.scan(swap_bits, words.reshape(32, -1), shifts)[0].reshape(words.shape)
