"""Elementary float32 functions that are accurate to a few ULPs on every platform.

JAX's defaults are not. On TPU v2 to v5e, https://docs.jax.dev/en/latest/accuracy.html gives errors
of up to 198 ULPs for a reciprocal, 116 for exp, 1,772 for expm1 and 4,034 for log1p. Code that a
certificate depends on calls these functions, and does not divide on the device.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike


@jax.custom_jvp
def compute_reciprocal(x: jax.Array) -> jax.Array:
    """Returns 1 / x with a relative error below 2.1 · 2⁻²⁴.

    One Newton step squares the relative error of the device's estimate, and adds two roundings.
    """
    # The barrier keeps the compiler from simplifying x * (1 / x).
    estimate = lax.optimization_barrier(1 / x)
    return estimate + estimate * (1 - x * estimate)


compute_reciprocal.defjvps(lambda tangent, result, _: -tangent * result * result)


def compute_exp(x: ArrayLike) -> jax.Array:
    """Returns eˣ within 2 ULPs."""
    return lax.exp(x, accuracy=lax.AccuracyMode.HIGHEST)


def compute_expm1(x: ArrayLike) -> jax.Array:
    """Returns eˣ − 1 within 2 ULPs, or 6.5 on a CPU."""
    return lax.expm1(x, accuracy=lax.AccuracyMode.HIGHEST)


def compute_log1p(x: jax.Array) -> jax.Array:
    """Returns log(1 + x) for x > −1, by one Newton step from the device's estimate."""
    estimate = jnp.log1p(x)
    # Both are 1 + x − exp(estimate). The first avoids cancellation above −½, the second below.
    residual = jnp.where(x > -0.5, x - compute_expm1(estimate), (1 + x) - compute_exp(estimate))
    return estimate + residual / (1 + x)  # The error of this division is of second order.
