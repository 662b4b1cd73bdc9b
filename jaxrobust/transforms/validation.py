"""Validates a transform's arguments. The values of traced parameters cannot be checked."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrobust.errors import InputError
from jaxrobust.validation import check_count, convert_to_float


def validate_image(image: ArrayLike, channel_counts: tuple[int, ...] = (1, 3)) -> jax.Array:
    """Returns one HWC `image` of uint8 or floats as float32 in pixel units, or raises."""
    image = jnp.asarray(image)
    if image.ndim != 3 or image.shape[2] not in channel_counts:
        raise InputError(
            f"image must be one HWC image with {' or '.join(map(str, channel_counts))} channels, "
            f"got shape {image.shape}. For a batch, use jax.vmap."
        )
    return convert_to_float(image)


def check_integers(name: str, parameter: Any, low: int, high: int) -> None:
    """Raises InputError if a concrete `parameter` holds anything but integers in [low, high]."""
    for value in _get_concrete_values(parameter) or ():
        check_count(name, value, low, high)


def resolve_static_bound[Bound](name: str, bound: Bound | None, parameter: Any) -> Bound | Any:
    """Returns a static upper bound on `parameter`, from which a transform derives array shapes.

    Args:
        name: The keyword by which the caller passes `bound`.
        bound: The caller's bound. If None, it is the maximum of `parameter`.
        parameter: Non-negative values, which may be traced if `bound` is given.
    """
    values = _get_concrete_values(parameter)
    if bound is None and values is None:
        raise InputError(
            f"{name} is required when the parameter that it bounds is traced, because it "
            "determines array shapes."
        )
    if min([*(values or ()), *(_get_concrete_values(bound or 0) or ())]) < 0:
        raise InputError(f"{name} and its parameter cannot be negative, got {bound} and {values}.")
    if bound is None:
        return max(values or ())
    if values and np.float32(max(values)) > np.float32(np.max(np.asarray(bound))):
        raise InputError(f"{name}={bound} is less than the parameter that it bounds, {parameter}.")
    return bound


def _get_concrete_values(parameter: Any) -> list[Any] | None:
    """Returns the elements of `parameter` as a flat list, or None if it is traced."""
    try:
        return np.asarray(parameter).ravel().tolist()
    except jax.errors.TracerArrayConversionError:
        return None
