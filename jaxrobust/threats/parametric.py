"""Transformations with one real parameter, user-defined or built in, to certify or to attack."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrobust.errors import InputError
from jaxrobust.validation import check_number

_MAX_MAGNITUDE = 1e30
_ONE_OPERATION_ROUNDING = 2.0**-23  # Bounds the error of one float32 operation with a result ≤ 1.
_SATURATION_MARGIN = 1e-6  # Covers the rounding error of the test whether a pixel is saturated.


@dataclasses.dataclass(frozen=True)
class Path:
    """The images `transform(image, t)` for t from `low` to `high`, as `Threat(path=...)`.

    A certificate is only as sound as `speed`. `certify` compares it with the distances between
    rendered images and raises InputError at a violation, but that check can miss one.

    Attributes:
        transform: A JAX function of one float32 HWC image and a scalar t, continuous in t.
        speed: A JAX function of the image and two values of t, the lower first. Between them,
            ‖d transform / dt‖₂ must never exceed the ℓ₂ norm of the result, which is a scalar or a
            bound for each pixel. The tighter it is, the fewer samples a certificate takes.
        low: The minimum t.
        high: The maximum t.
        identity: The t that leaves the image unchanged. A certified radius is measured from it.
        rounding: The maximum float32 error of a pixel of `transform`'s result. None means 10⁻⁵,
            and makes `certify` raise InputError if `transform` has an operation with a larger
            error on the device in use, such as a division, exp or log on a TPU.
        name: The name of the parameter in results.
    """

    transform: Callable[[jax.Array, jax.Array], jax.Array] = dataclasses.field(repr=False)
    speed: Callable[[jax.Array, jax.Array, jax.Array], ArrayLike] = dataclasses.field(repr=False)
    low: float
    high: float
    identity: float = 0.0
    rounding: float | None = dataclasses.field(default=None, repr=False)
    name: str = "path"

    def __post_init__(self) -> None:
        if not (callable(self.transform) and callable(self.speed)):
            raise InputError("A Path needs transform(image, t) and speed(image, low, high).")
        for name in ("low", "high", "identity"):
            self._check_field(name, minimum=-_MAX_MAGNITUDE)
        if self.rounding is not None:
            self._check_field("rounding", minimum=0)
        if not self.low <= self.identity <= self.high or math.isclose(self.low, self.high):
            raise InputError(
                f"A Path needs low <= identity <= high and low < high, but has low={self.low:g}, "
                f"high={self.high:g} and identity={self.identity:g}."
            )

    @property
    def is_saturating(self) -> bool:
        """Whether `transform` is a built-in one that clips its result to [0, 1]."""
        return self.transform is _apply_brightness or self.transform is _apply_contrast

    def _check_field(self, name: str, minimum: float) -> None:
        value = check_number(f"A Path's {name}", getattr(self, name), minimum, _MAX_MAGNITUDE)
        object.__setattr__(self, name, value)


def saturating_brightness(change: float | tuple[float, float]) -> Path:
    """Returns the path that adds a constant to every pixel and clips to [0, 1].

    Args:
        change: The range of the constant in pixel units: a number for ±`change`, or (low, high).
    """
    name = "saturating_brightness"
    if not isinstance(change, tuple | list) or len(change) != 2:
        max_change = check_number(name, change)
        change = -max_change, max_change
    low, high = (check_number(name, bound, -1, 1) for bound in change)
    return Path(
        _apply_brightness, _bound_brightness_speed, low, high, 0, _ONE_OPERATION_ROUNDING, name
    )


def make_saturating_contrast(low: float, high: float) -> Path:
    """Returns the path that multiplies each pixel by a factor from `low` to `high`, and clips."""
    return Path(
        _apply_contrast, _bound_contrast_speed, low, high, 1, _ONE_OPERATION_ROUNDING, "contrast"
    )


def _apply_brightness(image: jax.Array, change: jax.Array) -> jax.Array:
    return jnp.clip(image + change, 0, 1)


def _bound_brightness_speed(image: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    """Returns each pixel's speed: 1, or 0 if it is saturated for all changes in [low, high]."""
    return (high > -image) & (low < 1 + _SATURATION_MARGIN - image)


def _apply_contrast(image: jax.Array, factor: jax.Array) -> jax.Array:
    return jnp.clip(image * factor, 0, 1)


def _bound_contrast_speed(image: jax.Array, low: jax.Array, _high: jax.Array) -> jax.Array:
    """Returns each pixel's speed: its value, or 0 if it is saturated at the factor `low`."""
    return jnp.where(image * low < 1 + _SATURATION_MARGIN, image, 0)
