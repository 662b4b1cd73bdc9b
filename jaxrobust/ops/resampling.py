"""Bilinear resampling with mirrored borders, as in `skimage.transform`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

PixelCoordinates = ArrayLike | Sequence[ArrayLike]


def enlarge_window(image: jax.Array, start: PixelCoordinates, size: PixelCoordinates) -> jax.Array:
    """Returns a window of `image`, resized to the shape of `image`.

    Along an axis of n pixels, output i reads the window at (i + ½)·size/n − ½, mirrored at the
    window's edge.

    Args:
        image: One HWC image.
        start: The window's first (row, column), as integers.
        size: The window's (height, width), as integers.
    """
    start = jnp.asarray(start, jnp.int32)
    size = jnp.asarray(size, jnp.int32)
    for axis in (1, 0):
        length = image.shape[axis]
        positions = (jnp.arange(length, dtype=jnp.float32) + 0.5) * size[axis] / length - 0.5
        before, after, weight = find_mirrored_neighbors(positions, size[axis])
        first, second = (
            jnp.take(image, start[axis] + index, axis, mode="clip") for index in (before, after)
        )
        image = interpolate_linear(first, second, jnp.expand_dims(weight, (1 - axis, 2)))
    return image


def find_mirrored_neighbors(
    positions: jax.Array, length: int | jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the indices before and after each of `positions`, and the weight of the latter.

    An axis of `length` pixels is mirrored about its first and last pixel.
    """
    period = jnp.maximum(2 * (length - 1), 1)
    mirrored = abs(positions - period * jnp.floor(positions / period + 0.5))
    mirrored = jnp.minimum(mirrored, length - 1)
    before = mirrored.astype(jnp.int32)
    return before, jnp.minimum(before + 1, length - 1), mirrored - before


def interpolate_linear(first: jax.Array, second: jax.Array, weight: jax.Array) -> jax.Array:
    """Returns (1 − `weight`) · `first` + `weight` · `second`."""
    return first + weight * (second - first)
