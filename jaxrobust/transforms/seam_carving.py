"""Seam carving (Avidan and Shamir, 2007), with static shapes.

Seams are removed from an index map, which holds each pixel's flat index and keeps its width: the
rest of a row moves one column to the left, and its last index is repeated. The image is gathered
through that map once.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxrobust.ops.pallas import seams as kernel
from jaxrobust.ops.pallas.verification import KernelCheck
from jaxrobust.ops.resampling import enlarge_window
from jaxrobust.ops.seam_search import find_seam
from jaxrobust.runtime.sharding import match_varying_axes
from jaxrobust.transforms.validation import validate_image

_KERNEL = KernelCheck("seam carving", lambda image: carve_seams(image, 9, 0), 1e-5)


def carve_seams(
    image: jax.Array, columns: ArrayLike, rows: ArrayLike, *, found: jax.Array | None = None
) -> jax.Array:
    """Removes vertical and then horizontal seams, and enlarges the rest to the original shape.

    A seam is a connected path across the image with the minimum sum of Sobel energy, ties going to
    the left or the top. The energy is computed once for each direction. The border is never
    removed, so the height and width stay at least 2. The gradient holds the seams constant.

    Args:
        image: One HWC image.
        columns: The number of vertical seams.
        rows: The number of horizontal seams.
        found: The result of an earlier `seam_carving.find_seams(image, columns, rows)`, which
            avoids repeating the search.
    """
    image = validate_image(image)
    index_map = find_seams(image, columns, rows) if found is None else found
    columns, rows = _clip_seam_counts(image, columns, rows)
    height, width, channel_count = image.shape
    carved = _gather_pixels(image.reshape(-1, channel_count), index_map)
    return enlarge_window(carved, (0, 0), (height - rows, width - columns))


def find_seams(image: jax.Array, columns: ArrayLike, rows: ArrayLike) -> jax.Array:
    """Returns the HW index map without `columns` vertical and `rows` horizontal seams."""
    height, width, _ = image.shape
    columns, rows = _clip_seam_counts(image, columns, rows)
    luminance = match_varying_axes(_compute_luminance(lax.stop_gradient(image)), columns, rows)
    index_map = jnp.arange(luminance.size, dtype=jnp.int32).reshape(luminance.shape)
    index_map = _remove_vertical_seams(index_map, luminance, columns, height).T
    luminance = _gather_pixels(luminance.ravel(), index_map)
    return _remove_vertical_seams(index_map, luminance, rows, width - columns).T


def _clip_seam_counts(image: jax.Array, columns: ArrayLike, rows: ArrayLike) -> list[jax.Array]:
    """Returns `columns` and `rows`, limited to the pixels inside the image's border."""
    height, width, _ = image.shape
    return [
        jnp.clip(jnp.asarray(count, jnp.int32), 0, max(length - 2, 0))
        for count, length in ((columns, width), (rows, height))
    ]


def _gather_pixels(pixels: jax.Array, index_map: jax.Array) -> jax.Array:
    return pixels.at[index_map].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _compute_luminance(image: jax.Array) -> jax.Array:
    if image.shape[2] == 1:
        return image[..., 0]
    return 0.7154 * image[..., 1] + 0.2125 * image[..., 0] + 0.0721 * image[..., 2]


def _compute_energy(luminance: jax.Array) -> jax.Array:
    """Returns the root mean square of the two Sobel derivatives."""
    padded = lax.optimization_barrier(jnp.pad(luminance, 1, "edge"))
    vertical = padded[2:] - padded[:-2]
    horizontal = padded[:, 2:] - padded[:, :-2]
    vertical = (vertical[:, :-2] + vertical[:, 2:]) / 4 + vertical[:, 1:-1] / 2
    horizontal = (horizontal[:-2] + horizontal[2:]) / 4 + horizontal[1:-1] / 2
    return jnp.sqrt(vertical**2 + horizontal**2) / np.float32(np.sqrt(2))


def _remove_vertical_seams(
    index_map: jax.Array, luminance: jax.Array, seam_count: jax.Array, valid_row_count: ArrayLike
) -> jax.Array:
    """Removes seams from `index_map`, chosen on the first `valid_row_count` rows of `luminance`."""
    height, width = luminance.shape
    if width < 3:
        return index_map
    row, column = np.ogrid[:height, :width]
    energy = jnp.where(row < valid_row_count, _compute_energy(luminance), 0)
    energy = jnp.where((column == 0) | (column == width - 1), jnp.inf, energy)
    if kernel.supports_shape(height, width) and _KERNEL.is_enabled((height, width, 1)):
        return kernel.remove_seams(energy, index_map, seam_count)

    def remove_seam(_: jax.Array, planes: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        """Removes the seam of the energy, `planes[0]`, from all `planes`."""
        is_before_seam = column < find_seam(planes[0])[:, None]
        return tuple(
            jnp.where(is_before_seam, plane, jnp.hstack([plane[:, 1:], plane[:, -1:]]))
            for plane in planes
        )

    index_map = match_varying_axes(index_map, energy)
    return lax.fori_loop(0, seam_count, remove_seam, (energy, index_map))[1]
