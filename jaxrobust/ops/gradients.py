"""Operations with substitute derivatives, which keep an attack's gradient informative."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrobust.validation import RANGE_TOLERANCE


def clip_with_gradient(values: jax.Array, low: ArrayLike = 0.0, high: ArrayLike = 1.0) -> jax.Array:
    """Clips `values` to [`low`, `high`], with derivative 1 at the bounds.

    `jnp.clip` has derivative ½ there, which would halve the gradient at every transform of a chain.
    """
    return jnp.where(values < low, low, jnp.where(values > high, high, values))


def clip_pixels(image: jax.Array) -> jax.Array:
    """Clips `image` to [0, 1]. A value that is outside only by rounding keeps its derivative."""
    return straight_through(jnp.clip(image, 0, 1), jnp.where(is_in_range(image), image, 0))


def is_in_range(image: jax.Array) -> jax.Array:
    """Returns which values of `image` lie in [0, 1], up to `RANGE_TOLERANCE`."""
    return abs(image - 0.5) <= 0.5 + RANGE_TOLERANCE


@jax.custom_jvp
def straight_through(value: jax.Array, stand_in: jax.Array) -> jax.Array:
    """Returns exactly `value`, with the derivative of `stand_in`: a straight-through estimator.

    Args:
        value: The result of the forward pass.
        stand_in: A differentiable approximation of `value`, with the same shape and dtype.
    """
    return value


@straight_through.defjvp
def _substitute_tangent(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return primals[0], tangents[1]
