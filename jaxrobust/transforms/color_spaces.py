"""Adds offsets to an sRGB image in another colour space, with `skimage.color`'s conversions."""

import dm_pix
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrobust.ops.color_matrix import convert_from_planes, convert_to_planes
from jaxrobust.ops.gradients import clip_with_gradient, straight_through
from jaxrobust.transforms.validation import validate_image

MAX_HSV_GAIN = 16

_RGB_TO_XYZ = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
)
_RGB_TO_RELATIVE_XYZ: np.ndarray = _RGB_TO_XYZ / [[0.95047], [1], [1.08883]]  # D65's white point.
_RGB_TO_YUV = np.array(
    [
        [0.299, 0.587, 0.114],
        [-0.14714119, -0.28886916, 0.43601035],
        [0.61497538, -0.51496512, -0.10001026],
    ]
)


def shift_hsv(image: jax.Array, offsets: ArrayLike) -> jax.Array:
    """Adds `offsets` in HSV, and clips each component to [0, 1]: hue does not wrap.

    Grey has hue 0, so added saturation tints it red. The true derivative grows without bound near
    grey, by the ratio of new chroma to old, and near black, by the ratio of new value to old. The
    gradient limits both ratios to 16.

    Args:
        image: One HWC image with 3 channels.
        offsets: The values to add to hue, saturation and value.
    """
    image = validate_image(image, channel_counts=(3,))
    hue_offset, saturation_offset, value_offset = _broadcast_offsets(offsets)
    red, green, blue = convert_to_planes(np.eye(3), image)
    max_channel = jnp.maximum(jnp.maximum(red, green), blue)
    chroma = max_channel - jnp.minimum(jnp.minimum(red, green), blue)
    value = clip_with_gradient(max_channel + value_offset)
    saturation = _divide_with_bounded_gradient(chroma, max_channel, value / MAX_HSV_GAIN)
    saturation = clip_with_gradient(saturation + saturation_offset)

    is_red = red == max_channel
    is_green = green == max_channel
    difference = jnp.where(is_red, green - blue, jnp.where(is_green, blue - red, red - green))
    sector = jnp.where(is_red, jnp.where(difference < 0, 6, 0), jnp.where(is_green, 2, 4))
    min_chroma = value * saturation / MAX_HSV_GAIN
    hue = (sector + _divide_with_bounded_gradient(difference, chroma, min_chroma)) / 6
    hue = clip_with_gradient(hue + hue_offset)
    # If XLA fuses the two conversions, the first is several times slower on a CPU.
    hsv = jax.lax.optimization_barrier(jnp.stack([hue, saturation, value]))
    return convert_from_planes(np.eye(3), dm_pix.hsv_to_rgb(hsv, channel_axis=0))


def shift_xyz(image: jax.Array, offsets: ArrayLike) -> jax.Array:
    """Adds `offsets` in CIE XYZ, and clips each component to [0, 1].

    Args:
        image: One HWC image with 3 channels.
        offsets: The values to add to X, Y and Z.
    """
    image = validate_image(image, channel_counts=(3,))
    xyz = convert_to_planes(_RGB_TO_XYZ, _decode_srgb(image))
    xyz = clip_with_gradient(xyz + _stack_plane_scalars(*_broadcast_offsets(offsets)))
    return _encode_srgb(convert_from_planes(np.linalg.inv(_RGB_TO_XYZ), xyz))


def shift_lab(image: jax.Array, offsets: ArrayLike) -> jax.Array:
    """Adds `offsets` in CIE L*a*b* under D65, and clips L* to [0, 100].

    Args:
        image: One HWC image with 3 channels.
        offsets: The values to add to L*, a* and b*.
    """
    image = validate_image(image, channel_counts=(3,))
    l_offset, a_offset, b_offset = _broadcast_offsets(offsets)
    xyz = convert_to_planes(_RGB_TO_RELATIVE_XYZ, _decode_srgb(image))
    # L* = 116·f_y − 16, a* = 500·(f_x − f_y) and b* = 200·(f_y − f_z).
    f = jnp.where(xyz > 0.008856, _compute_power(xyz, 1 / 3, 0.008856), 7.787 * xyz + 16 / 116)
    f_y_offset = clip_with_gradient(f[1] + l_offset / 116, 16 / 116, 1) - f[1]
    f = f + f_y_offset + _stack_plane_scalars(a_offset / 500, 0, -b_offset / 200)
    f = clip_with_gradient(f, _stack_plane_scalars(-np.inf, -np.inf, 0), np.inf)
    xyz = jnp.where(f > 0.2068966, f**3, (f - 16 / 116) / 7.787)
    return _encode_srgb(convert_from_planes(np.linalg.inv(_RGB_TO_RELATIVE_XYZ), xyz))


def shift_yuv(image: jax.Array, offsets: ArrayLike) -> jax.Array:
    """Adds `offsets` in YUV, and clips Y to [0, 1].

    Args:
        image: One HWC image with 3 channels.
        offsets: The values to add to Y, U and V.
    """
    image = validate_image(image, channel_counts=(3,))
    yuv = convert_to_planes(_RGB_TO_YUV, image) + _stack_plane_scalars(*_broadcast_offsets(offsets))
    low = _stack_plane_scalars(0, -np.inf, -np.inf)
    high = _stack_plane_scalars(1, np.inf, np.inf)
    return convert_from_planes(np.linalg.inv(_RGB_TO_YUV), clip_with_gradient(yuv, low, high))


def _broadcast_offsets(offsets: ArrayLike) -> jax.Array:
    return jnp.broadcast_to(jnp.asarray(offsets, jnp.float32), 3)


def _stack_plane_scalars(*values: ArrayLike) -> jax.Array:
    """Returns one scalar for each of the CHW planes, with shape C11."""
    return jnp.array(values, jnp.float32)[:, None, None]


def _divide_with_bounded_gradient(
    numerator: jax.Array, denominator: jax.Array, min_denominator: jax.Array
) -> jax.Array:
    """Returns the quotient, or 0 for x / 0. Only its derivative applies `min_denominator`."""
    is_defined = denominator > 0
    quotient = jax.lax.stop_gradient(numerator / jnp.where(is_defined, denominator, 1))
    bounded_denominator = jnp.maximum(jnp.maximum(denominator, min_denominator), 1e-20)
    gain = jax.lax.stop_gradient(is_defined / bounded_denominator)
    return straight_through(quotient, gain * (numerator - quotient * denominator))


def _compute_power(base: jax.Array, exponent: float, min_base: float) -> jax.Array:
    """Returns max(`base`, `min_base`) ** `exponent`, whose derivative is finite at 0."""
    return jnp.exp(exponent * jnp.log(jnp.maximum(base, min_base)))


def _decode_srgb(srgb: jax.Array) -> jax.Array:
    """Returns the linear RGB values of gamma-encoded `srgb`."""
    return jnp.where(
        srgb > 0.04045, _compute_power((srgb + 0.055) / 1.055, 2.4, 0.04), srgb / 12.92
    )


def _encode_srgb(linear: jax.Array) -> jax.Array:
    """Returns the gamma-encoded values of `linear` RGB."""
    curve = 1.055 * _compute_power(linear, 1 / 2.4, 0.0031308) - 0.055
    return jnp.where(linear > 0.0031308, curve, 12.92 * linear)
