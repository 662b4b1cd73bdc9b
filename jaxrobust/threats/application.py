"""The one definition of how a threat transforms an image.

Attacks, certificates, training and plots all call `apply_threat`, so they agree on the order and
the arithmetic. The float32 error bounds of the geometric certificates assume that arithmetic.
"""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrobust import transforms
from jaxrobust.ops.gradients import clip_pixels
from jaxrobust.transforms import geometric

TRANSFORMATION_ORDER = (
    "path",
    "rotation",
    "scaling",
    "blur",
    "translation",
    "brightness",
    "contrast",
)

PathTransform = Callable[[jax.Array, jax.Array], jax.Array]


def apply_threat(
    image: jax.Array,
    parameters: Mapping[str, ArrayLike],
    *,
    path_transform: PathTransform | None = None,
    wrap: bool = False,
    clip: bool = False,
    visibility_mask: ArrayLike | None = None,
) -> jax.Array:
    """Returns `image` after the transformations in `parameters`, in `TRANSFORMATION_ORDER`.

    Args:
        image: One float32 HWC image.
        parameters: The value of each transformation to apply; an absent one adds no operation.
            "path" is the t of `path_transform`, "rotation" is in degrees anticlockwise, "scaling"
            and "contrast" are factors, "blur" is a variance in square pixels, "translation" is a
            (rows, columns) shift in pixels, and "brightness" is in pixel units.
        path_transform: The `Path.transform` that "path" applies.
        wrap: `Threat.wraps`: whether blur and translation continue the image periodically.
        clip: Whether to clip the result to [0, 1].
        visibility_mask: Booleans of shape (height, width, 1) that select the pixels to keep after
            rotation and scaling; the others become 0. It replaces the mask that scaling derives
            from its factor, so that rounding the factor cannot move a sample across a jump.

    Raises:
        ValueError: If `parameters` has an unknown key, or "path" without `path_transform`.
    """
    if unknown_names := sorted(parameters.keys() - {*TRANSFORMATION_ORDER}):
        raise ValueError(f"parameters has keys that are not transformations: {unknown_names}.")
    if "path" in parameters:
        if path_transform is None:
            raise ValueError('parameters has the key "path", but path_transform is None.')
        image = path_transform(image, jnp.asarray(parameters["path"]))
    if "rotation" in parameters:
        image = transforms.rotate(image, parameters["rotation"])
    if "scaling" in parameters and visibility_mask is None:
        image = transforms.scale(image, parameters["scaling"])
    elif "scaling" in parameters:
        source_points = geometric.compute_scaling_source(image.shape, parameters["scaling"])
        image = geometric.interpolate_bilinear(image, source_points)
    if visibility_mask is not None:
        image = jnp.where(visibility_mask, image, 0)
    if "blur" in parameters:
        image = transforms.spectral_blur(image, parameters["blur"], wrap=wrap)
    if "translation" in parameters:
        image = transforms.translate(image, parameters["translation"], wrap=wrap)
    if "contrast" in parameters:
        image = transforms.relight(image, parameters.get("brightness", 0), parameters["contrast"])
    elif "brightness" in parameters:
        image = image + parameters["brightness"]
    return clip_pixels(image) if clip else image
