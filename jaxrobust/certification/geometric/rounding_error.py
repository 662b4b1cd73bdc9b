"""Bounds on how far float32 arithmetic moves a rendered image from the exact one."""

import math

import numpy as np

from jaxrobust.certification.geometric.warps import Warp

EPSILON = 2.0**-24  # The relative error of one float32 operation.
# In pixels along either axis. Up to here `bound_source_error` stays below 0.005 px, and scaling's
# jumps differ in float32.
MAX_IMAGE_SIZE = 2048


def bound_source_error(warp: Warp, shape: tuple[int, ...]) -> float:
    """Returns a bound, in pixels along either axis, on the error of a visible pixel's source point.

    In units of EPSILON times the half-diagonal of `shape`: 3 per radian for rounding and converting
    the angle, 6 for a sine and cosine that are each off by 4 ULPs, 3 for the products and their
    sum, and 2 for adding the centre. JAX's accuracy table gives at most 3.5 ULPs on any platform. A
    ULP is at most EPSILON, except for the cosine of 0, where the products and their sum need 1.

    Scaling needs 6.1: 1 for rounding the factor, 2.1 for `elementary.compute_reciprocal`, 1 for the
    product, and 2 for adding the centre.
    """
    return EPSILON * math.hypot(*shape[:2]) / 2 * (3 * warp.max_radians + 11)


def bound_rendering_error(warp: Warp, image: np.ndarray) -> float:
    """Returns a bound on the ℓ₂ error of `render_sample` for the HWC `image`, anywhere on `warp`.

    An error in a source point changes its pixel by at most that error times the gradient of an
    adjacent cell, and a limited number of source points are adjacent to one cell. Interpolating and
    adding the brightness lose at most 16 EPSILON more in each pixel.
    """
    height, width, channels = image.shape
    padded = np.zeros((height + 2, width + 2, channels))  # `np.pad` takes longer than the rest.
    padded[1:-1, 1:-1] = image
    vertical = abs(padded[1:] - padded[:-1])
    horizontal = abs(padded[:, 1:] - padded[:, :-1])
    max_vertical = np.maximum(vertical[:, 1:], vertical[:, :-1])
    max_horizontal = np.maximum(horizontal[1:], horizontal[:-1])
    gradient_norm = math.sqrt(np.square(max_vertical + max_horizontal).sum())
    points_per_axis = math.floor(1.01 * warp.max_zoom) + 1
    position_error = bound_source_error(warp, image.shape) * points_per_axis * gradient_norm
    return position_error + 16 * EPSILON * math.sqrt(image.size)
