"""Transforms that move pixels: TSS's rotation, scaling and translation, and BaRT's swirl and zoom.

Rotation and scaling interpolate bilinearly with black outside the image. Their source coordinates
are computed elementwise: a matrix product would run in reduced precision on GPUs and TPUs, and move
pixels further than a certificate allows for. So would a TPU's division.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates
from jax.typing import ArrayLike

from jaxrobust.ops.elementary import compute_reciprocal
from jaxrobust.ops.resampling import (
    PixelCoordinates,
    enlarge_window,
    find_mirrored_neighbors,
    interpolate_linear,
)
from jaxrobust.transforms.validation import validate_image

Points = tuple[jax.Array, jax.Array]  # Rows and columns, as offsets in pixels from the centre.


def rotate(image: ArrayLike, degrees: ArrayLike, *, disc: bool = False) -> jax.Array:
    """Returns `image` rotated about its centre, by bilinear interpolation with black outside.

    Args:
        image: One HWC image.
        degrees: The anticlockwise angle.
        disc: Whether to apply the circular mask `disc_mask` to the result, as TSS does.
    """
    image = validate_image(image)
    rotated = interpolate_bilinear(image, compute_rotation_source(image.shape, degrees))
    return jnp.where(disc_mask(image.shape), rotated, 0) if disc else rotated


def scale(image: ArrayLike, factor: ArrayLike) -> jax.Array:
    """Returns `image` scaled about its centre, by bilinear interpolation with black outside.

    As in TSS, a shrunken image has a hard edge, so the output is discontinuous in `factor` wherever
    a row or column of pixels turns black. The first discontinuity is just below 1.

    Args:
        image: One HWC image.
        factor: The magnification, which enlarges above 1 and shrinks below.
    """
    image = validate_image(image)
    scaled = interpolate_bilinear(image, compute_scaling_source(image.shape, factor))
    return jnp.where(make_scaling_mask(image.shape, factor), scaled, 0)


def translate(image: ArrayLike, shift: ArrayLike, *, wrap: bool = True) -> jax.Array:
    """Returns `image` with its content moved up and to the left.

    Args:
        image: One HWC image.
        shift: The (rows, columns) to move by, each rounded to an integer.
        wrap: Whether pixels that leave at one edge enter at the opposite one. If not, black enters.
    """
    image = validate_image(image)
    for axis, offset in enumerate(jnp.round(jnp.asarray(shift, jnp.float32)).astype(jnp.int32)):
        length = image.shape[axis]
        source = jnp.arange(length) + offset
        image = image.take(source % length, axis, mode="clip")
        if not wrap:
            image *= jnp.expand_dims((source >= 0) & (source < length), (1 - axis, 2))
    return image


def swirl(
    image: jax.Array, strength: ArrayLike, radius: ArrayLike, centre: PixelCoordinates
) -> jax.Array:
    """Returns `image` twisted about a point, by bilinear interpolation with mirrored borders.

    The pixel at polar position (ρ, φ) reads the input at (ρ, φ + a·exp(−5ρ / (r·ln 2))).

    Args:
        image: One HWC image.
        strength: The angle a at the centre, in radians.
        radius: The extent r, a positive number of pixels.
        centre: The (row, column) of the origin, in pixels.
    """
    image = validate_image(image)
    height, width, channel_count = image.shape
    strength, radius, centre = (jnp.asarray(x, jnp.float32) for x in (strength, radius, centre))
    rows = jnp.arange(height, dtype=jnp.float32)[:, None] - centre[0]
    columns = jnp.arange(width, dtype=jnp.float32) - centre[1]
    angle = strength * jnp.exp(jnp.sqrt(rows**2 + columns**2) * (-5 / math.log(2) / radius))
    # Without the barrier, XLA repeats the trigonometry for every channel.
    cos, sin = jax.lax.optimization_barrier((jnp.cos(angle), jnp.sin(angle)))
    source_rows = centre[0] + cos * rows + sin * columns
    top, bottom, row_weight = find_mirrored_neighbors(source_rows, height)
    source_columns = centre[1] + cos * columns - sin * rows
    *neighbor_columns, column_weight = find_mirrored_neighbors(source_columns, width)
    pixels = image.reshape(height * width, channel_count)

    def interpolate_row(row: jax.Array) -> jax.Array:
        first, second = (
            jnp.take(pixels, row * width + column, 0, mode="clip") for column in neighbor_columns
        )
        return interpolate_linear(first, second, column_weight[..., None])

    return interpolate_linear(interpolate_row(top), interpolate_row(bottom), row_weight[..., None])


def zoom(image: jax.Array, margins: PixelCoordinates) -> jax.Array:
    """Returns a crop of `image`, enlarged to the original shape by bilinear interpolation.

    Args:
        image: One HWC image.
        margins: The integer numbers of pixels to remove at the (top, bottom, left, right).
    """
    image = validate_image(image)
    margins = jnp.asarray(margins, jnp.int32)
    rows_before, rows_after, columns_before, columns_after = margins
    height = image.shape[0] - rows_before - rows_after
    width = image.shape[1] - columns_before - columns_after
    return enlarge_window(image, (rows_before, columns_before), (height, width))


def disc_mask(shape: tuple[int, ...]) -> np.ndarray:
    """Returns the circular mask: which pixels lie within an image's inscribed circle.

    Args:
        shape: The image's (height, width, channels).

    Returns:
        Booleans with shape HW1.
    """
    rows, columns = make_center_offsets(shape)
    return (rows**2 + columns**2 <= min(rows.max(), columns.max()) ** 2)[..., None]


def make_center_offsets(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Returns each pixel's row and column offset from the centre, with shapes H1 and 1W."""
    rows, columns = (np.arange(n, dtype=np.float32) - np.float32((n - 1) / 2) for n in shape[:2])
    return rows[:, None], columns[None, :]


def compute_scaling_thresholds(shape: tuple[int, ...]) -> np.ndarray:
    """Returns the minimum factor at which each pixel of a scaled image is visible: float64, HW."""
    rows, columns = (
        abs(offsets).astype(float) / max(offsets.max(), 0.5)
        for offsets in make_center_offsets(shape)
    )
    return np.maximum(rows, columns)


def make_scaling_mask(shape: tuple[int, ...], factor: ArrayLike) -> jax.Array:
    """Returns which pixels of an image scaled by `factor` are visible, with shape HW1.

    `factor` and the thresholds are each rounded to float32 once, so a factor at or above a
    threshold stays at or above it.
    """
    thresholds = compute_scaling_thresholds(shape).astype("f4")[..., None]
    return jnp.asarray(factor, jnp.float32) >= thresholds


def compute_rotation_source(shape: tuple[int, ...], degrees: ArrayLike) -> Points:
    """Returns the point that each pixel reads in a rotation by `degrees`."""
    rows, columns = make_center_offsets(shape)
    angle = jnp.deg2rad(jnp.asarray(degrees, jnp.float32))
    cos = jnp.cos(angle)
    sin = jnp.sin(angle)
    return cos * rows + sin * columns, cos * columns - sin * rows


def compute_scaling_source(shape: tuple[int, ...], factor: ArrayLike) -> Points:
    """Returns the point that each pixel reads in a scaling by `factor`."""
    rows, columns = jnp.broadcast_arrays(*make_center_offsets(shape))
    inverse_factor = compute_reciprocal(jnp.asarray(factor, jnp.float32))
    return rows * inverse_factor, columns * inverse_factor


def interpolate_bilinear(image: jax.Array, source: Points) -> jax.Array:
    """Returns the zero-padded HWC `image` at the points `source`. It is continuous in `source`."""
    coordinates = [
        offsets + (length - 1) / 2 for offsets, length in zip(source, image.shape[:2], strict=True)
    ]

    def interpolate_plane(plane: jax.Array) -> jax.Array:
        return map_coordinates(plane, coordinates, order=1, mode="constant")

    return jax.vmap(interpolate_plane, in_axes=2, out_axes=2)(image)
