"""Multiplies each pixel by a 3×3 matrix, while converting between HWC images and CHW planes.

Planes vectorise better than a last axis of length 3. Even the identity matrix is faster than a
transpose, which XLA fuses with adjacent operations so that they are repeated for each channel.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrobust.runtime.backend import get_profile


def convert_to_planes(matrix: ArrayLike, image: jax.Array) -> jax.Array:
    """Returns `matrix @ pixel` for each pixel of the HWC `image`, as CHW planes."""
    return _multiply_matrices(matrix, image.reshape(-1, 3).T).reshape(3, *image.shape[:2])


def convert_from_planes(matrix: np.ndarray, planes: jax.Array) -> jax.Array:
    """Returns `matrix @ pixel` for each pixel of the CHW `planes`, as an HWC image."""
    return _multiply_matrices(planes.reshape(3, -1).T, matrix.T).reshape(*planes.shape[1:], 3)


def _multiply_matrices(first: ArrayLike, second: ArrayLike) -> jax.Array:
    """Returns `first @ second`, whose contracted axis has length 3."""
    first = jnp.asarray(first, jnp.float32)
    second = jnp.asarray(second, jnp.float32)
    if get_profile().batches_transforms:  # Elementwise, so that an accelerator fuses it.
        return first[:, :1] * second[:1] + first[:, 1:2] * second[1:2] + first[:, 2:] * second[2:]
    return jnp.matmul(first, second, precision="highest")
