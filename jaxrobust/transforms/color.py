"""Pixelwise transforms in RGB: brightness and contrast, precision, and mixes with grey."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrobust.ops.color_matrix import convert_to_planes
from jaxrobust.ops.gradients import straight_through
from jaxrobust.transforms.validation import check_integers, validate_image


def relight(image: ArrayLike, brightness: ArrayLike = 0.0, factor: ArrayLike = 1.0) -> jax.Array:
    """Returns `factor` · (`image` + `brightness`), TSS's change of brightness and then contrast.

    Args:
        image: One HWC image.
        brightness: The offset, in pixel units.
        factor: The contrast factor.
    """
    return (validate_image(image) + brightness) * factor


def reduce_precision(image: jax.Array, levels: ArrayLike) -> jax.Array:
    """Returns round(`levels` · `image`) / `levels`, with halves to even. The derivative is 1.

    Args:
        image: One HWC image.
        levels: For each channel, the number of quantisation steps in [0, 1].
    """
    image = validate_image(image)
    levels = jnp.asarray(levels, jnp.float32)
    return straight_through(jnp.round(levels * image) / levels, image)


def grey_mix(image: jax.Array, weights: ArrayLike) -> jax.Array:
    """Replaces every channel of a pixel x by the grey level `weights` · x.

    Args:
        image: One HWC image with 3 channels.
        weights: Three weights, which should sum to 1.
    """
    image = validate_image(image, channel_counts=(3,))
    return partial_grey(image, weights, 0)


def partial_grey(image: jax.Array, weights: ArrayLike, keep: ArrayLike) -> jax.Array:
    """Replaces channel c of a pixel x by keep_c·x_c + (1 − keep_c)·g, where g = `weights` · x.

    Args:
        image: One HWC image with 3 channels.
        weights: Three weights, which should sum to 1.
        keep: For each channel, the fraction of its original value.
    """
    image = validate_image(image, channel_counts=(3,))
    keep = jnp.asarray(keep, jnp.float32).reshape(-1, 1)
    matrix = keep * jnp.eye(3, dtype=jnp.float32) + (1 - keep) * jnp.asarray(weights, jnp.float32)
    return jnp.moveaxis(convert_to_planes(matrix, image), 0, 2)


def two_thirds_grey(image: jax.Array, channel: ArrayLike, weights: ArrayLike) -> jax.Array:
    """Keeps one channel, and replaces the other two by their weighted mean.

    Args:
        image: One HWC image with 3 channels.
        channel: The index of the channel to keep.
        weights: The weights of the other two channels, which should sum to 1.
    """
    image = validate_image(image, channel_counts=(3,))
    check_integers("channel", channel, 0, 2)
    return partial_grey(image, _insert_zero_weight(channel, weights), jnp.arange(3) == channel)


def one_channel_grey(
    image: jax.Array, channel: ArrayLike, weights: ArrayLike, share: ArrayLike
) -> jax.Array:
    """Mixes one channel with the weighted mean of the other two.

    Args:
        image: One HWC image with 3 channels.
        channel: The index of the channel to change.
        weights: The weights of the other two channels, which should sum to 1.
        share: The fraction of that mean in the mix: 0 changes nothing, and 1 replaces the channel.
    """
    image = validate_image(image, channel_counts=(3,))
    check_integers("channel", channel, 0, 2)
    keep = 1 - share * (jnp.arange(3) == channel)
    return partial_grey(image, _insert_zero_weight(channel, weights), keep)


def _insert_zero_weight(channel: ArrayLike, weights: ArrayLike) -> jax.Array:
    """Returns the two `weights` as three, with a zero at index `channel`."""
    first, second = jnp.broadcast_to(jnp.asarray(weights, jnp.float32), 2)
    index = jnp.arange(3)
    return jnp.where(index == channel, 0, jnp.where(index - (index > channel) == 0, first, second))
