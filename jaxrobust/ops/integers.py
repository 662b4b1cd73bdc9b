"""Index arithmetic, written so that XLA vectorises it on a CPU."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrobust.ops.mapping import map_rows


def floor_divide(dividend: jax.Array, divisor: ArrayLike) -> jax.Array:
    """Returns `dividend // divisor` for integers from 0 to 2^21, by float32 division."""
    # Adding ½ keeps the rounding error from crossing an integer.
    return ((dividend.astype(jnp.float32) + 0.5) / jnp.asarray(divisor, "f4")).astype(jnp.int32)


def gather_flat(table: jax.Array, indices: jax.Array) -> jax.Array:
    """Returns `table.ravel()[indices]`, for `indices` whose first axis is short."""
    return map_rows(lambda row: table.ravel().take(row, mode="clip"), indices)
