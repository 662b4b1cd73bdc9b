"""The Resize operator, as one static interpolation matrix for each axis."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jaxrobust.models.importers.onnx.operators.base import (
    Array,
    Operator,
    get_namespace,
    list_integers,
    require_supported,
)

_ROUNDING_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _compute_coordinates(mode: str, length: int, new_length: int, scale: float) -> np.ndarray:
    """Returns the input coordinate of each output element, with shape (new_length,)."""
    indices = np.arange(new_length)
    centers = (indices + 0.5) / scale - 0.5
    coordinates = {
        "half_pixel": centers,
        "half_pixel_symmetric": centers + length / 2 * (1 - new_length / (scale * length)),
        "pytorch_half_pixel": centers if new_length > 1 else np.zeros(1),
        "align_corners": indices * (length - 1) / max(new_length - 1, 1),
        "asymmetric": indices / scale,
    }
    require_supported("coordinate_transformation_mode", mode, coordinates)
    return coordinates[mode]


def _evaluate_cubic_kernel(distances: np.ndarray, a: float) -> np.ndarray:
    """Returns Keys' kernel with the coefficient `a`, at non-negative `distances`."""
    inner = ((a + 2) * distances - (a + 3)) * distances**2 + 1
    outer = a * (((distances - 5) * distances + 8) * distances - 4)
    return np.select([distances <= 1, distances < 2], [inner, outer])


def _make_interpolation_matrix(
    coordinates: np.ndarray, length: int, cubic_a: float | None, width: float, exclude_outside: int
) -> np.ndarray:
    """Returns weights of shape (len(coordinates), length).

    Args:
        coordinates: The input coordinate of each output element.
        length: The number of input elements.
        cubic_a: The cubic kernel's coefficient, or None for the linear kernel.
        width: The factor that widens the kernel, which exceeds 1 for antialiasing.
        exclude_outside: Whether elements outside the input are omitted, or else equal its edge.
    """
    margin = 0 if exclude_outside else math.ceil(2 * width) + 1
    indices = np.arange(-margin, length + margin)
    distances = abs(coordinates[:, None] - indices) / width
    if cubic_a is None:
        weights = np.maximum(1 - distances, 0)
    else:
        weights = _evaluate_cubic_kernel(distances, cubic_a)
    weights /= weights.sum(1, keepdims=True)
    return weights @ np.eye(length)[indices.clip(0, length - 1)]


def _compute_lengths_and_scales(
    lengths: np.ndarray, scales: Array, sizes: Array, policy: str
) -> tuple[list[int], np.ndarray]:
    """Returns the output's length along each resized axis, and the scale of its coordinates."""
    require_supported("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    if sizes is None or sizes.size == 0:
        return list_integers(scales * lengths.astype(np.float32)), scales.astype(float)
    ratios = sizes / lengths
    if policy == "stretch":
        return list_integers(sizes), ratios
    scale = ratios.min() if policy == "not_larger" else ratios.max()
    return list_integers(scale * lengths + 0.5), np.full(len(lengths), scale)


def _resize_axes(
    x: Array,
    roi: Array = None,  # This and `extrapolation_value` apply only to "tf_crop_and_resize".
    scales: Array = None,
    sizes: Array = None,
    *,
    antialias: int = 0,
    axes: Array = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Array:
    if opset < 11:  # Its inputs and its coordinates differ.
        require_supported("opset", opset, ())
    require_supported("mode", mode, ("nearest", "linear", "cubic"))
    require_supported("nearest_mode", nearest_mode, _ROUNDING_FUNCTIONS)
    axes = axes or range(x.ndim)
    new_lengths, scales = _compute_lengths_and_scales(
        np.take(x.shape, axes), scales, sizes, keep_aspect_ratio_policy
    )
    for axis, new_length, scale in zip(axes, new_lengths, scales, strict=True):
        length = x.shape[axis]
        coordinates = _compute_coordinates(
            coordinate_transformation_mode, length, new_length, scale
        )
        if scale == 1:
            continue
        if mode == "nearest":
            indices = _ROUNDING_FUNCTIONS[nearest_mode](coordinates).clip(0, length - 1)
            x = get_namespace(x).take(x, indices.astype(int), axis)
            continue
        matrix = _make_interpolation_matrix(
            coordinates,
            length,
            cubic_coeff_a if mode == "cubic" else None,
            max(1 / scale, 1) if antialias else 1,
            exclude_outside,
        )
        product = jnp.tensordot(x, matrix.astype(x.dtype), (axis, 1), precision="highest")
        x = jnp.moveaxis(product, -1, axis)
    return x


OPERATORS = {"Resize": Operator(_resize_axes, (1, 2, 3))}
