"""The threat model: the transformations and perturbations that an attacker may apply."""

import dataclasses
import math

import numpy as np

from jaxrobust.errors import InputError, check_choice
from jaxrobust.threats.parametric import Path
from jaxrobust.validation import check_number

Range = float | tuple[float, float]

# The components that take a range, with the widest range of each as a change from the identity.
_RANGE_LIMITS = {
    "rotation": (-360.0, 360.0),
    "scaling": (-0.99, 99.0),
    "brightness": (-1.0, 1.0),
    "contrast": (-0.99, 99.0),
}
_FACTOR_COMPONENTS = ("scaling", "contrast")  # Their range may also be given as two factors.
_MAGNITUDE_COMPONENTS = ("translation", "blur", "l2", "linf")  # They take one non-negative number.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Threat:
    """The set of changes that an attacker may choose from. Zero disables a component.

    The components apply in this order: the path, rotation, scaling, blur, translation, brightness,
    contrast, and a bounded perturbation. For the first four fields, a number is a symmetric range
    and a pair is (low, high), which must include the identity.

    Attributes:
        rotation: Degrees, anticlockwise.
        scaling: Zoom about the centre. 0.3, (-0.3, 0.3) and (0.7, 1.3) all mean ±30%.
        brightness: A constant added to every pixel, in pixel units.
        contrast: A factor on every pixel, written like `scaling`.
        translation: The maximum length of an integer shift, in pixels. `certify` and `attack` need
            0 or at least 1.
        blur: The maximum variance of a `spectral_blur`, in square pixels.
        l2: The maximum ℓ₂ norm of a perturbation, in pixel units.
        linf: The maximum L∞ norm of a perturbation, in pixel units.
        path: A user-defined transformation.
        padding: "wrap" continues the image periodically, and is the default with a translation.
            "black" fills with zeros. Unless the threat wraps, a blur mirrors the image's edges.
        clip: Whether the image is clipped to [0, 1] after the last transformation, and again after
            the perturbation. False is TSS's definition. An attack with `l2` or `linf` alone clips
            in either case.

    >>> Threat(rotation=30, brightness=0.2).range("rotation")
    (-30.0, 30.0)
    """

    rotation: Range = 0.0
    scaling: Range = 0.0
    brightness: Range = 0.0
    contrast: Range = 0.0
    translation: float = 0.0
    blur: float = 0.0
    l2: float = 0.0
    linf: float = 0.0
    path: Path | None = None
    padding: str | None = None
    clip: bool = True

    def __post_init__(self) -> None:
        for name in _RANGE_LIMITS:
            object.__setattr__(self, name, _check_range(name, getattr(self, name)))
        for name in _MAGNITUDE_COMPONENTS:
            object.__setattr__(self, name, check_number(name, getattr(self, name)))
        if not isinstance(self.path, Path | None):
            raise InputError(f"path must be a jaxrobust.Path, got {self.path!r}.")
        if self.clip not in (True, False):
            raise InputError(f"clip must be True or False, got {self.clip!r}.")
        object.__setattr__(self, "clip", bool(self.clip))
        if self.padding is not None:
            check_choice("padding", self.padding, ("wrap", "black"))
            if not (self.translation or (self.blur and self.wraps)):
                raise InputError(
                    f'padding="{self.padding}" would have no effect. It applies to a translation, '
                    'and "wrap" also to a blur.'
                )
        if self.linf > 1:
            raise InputError(
                f"linf={self.linf:g} exceeds the pixel range [0, 1]. "
                f"Did you mean {self.linf:g}/255?"
            )

    @property
    def parts(self) -> tuple[str, ...]:
        """The names of the enabled components, in the order of the fields."""
        names = (*_RANGE_LIMITS, *_MAGNITUDE_COMPONENTS, "path")
        return tuple(name for name in names if getattr(self, name))

    @property
    def depends_on_clip(self) -> bool:
        """Whether `clip` can affect a result of `certify` or `attack`."""
        return self._can_leave_unit_range or (self.l2 > 0 and len(self.parts) > 1)

    @property
    def clips_transformation(self) -> bool:
        """Whether clipping can change the transformed image, before any perturbation."""
        return self.clip and self._can_leave_unit_range

    @property
    def wraps(self) -> bool:
        """Whether translation and blur continue the image periodically."""
        return self.padding == "wrap" or (self.padding is None and self.translation > 0)

    @property
    def longest_shift(self) -> float:
        """`translation` plus a rounding margin, so that √50 includes the shifts of that length."""
        return self.translation * (1 + 1e-14)

    def range(self, name: str) -> tuple[float, float]:
        """Returns the (low, high) of the component `name`, as changes from the identity."""
        value = getattr(self, name)
        if isinstance(value, Path):
            return value.low - value.identity, value.high - value.identity
        if name in _MAGNITUDE_COMPONENTS:
            return 0.0, value
        return value if isinstance(value, tuple) else (0 - value, value)  # -value could be -0.0.

    def __repr__(self) -> str:
        names = list(self.parts)
        if self.padding is not None:
            names.append("padding")
        if self.depends_on_clip or not self.clip:
            names.append("clip")
        return f"Threat({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    @property
    def _can_leave_unit_range(self) -> bool:
        """Whether the transformations can move a pixel out of [0, 1]. A blur can overshoot."""
        is_path_unbounded = self.path is not None and not self.path.is_saturating
        return is_path_unbounded or any((self.brightness, self.blur, self.range("contrast")[1]))


def check_translation(threat: Threat) -> None:
    """Raises InputError if `threat.translation` is enabled and admits only the identity."""
    if 0 < threat.longest_shift < 1:
        raise InputError(
            f"translation={threat.translation} contains no shift: it is the length, in pixels, of "
            "an integer shift, and does not cover fractions of a pixel. Use at least 1."
        )


def list_shifts(threat: Threat, image_shape: tuple[int, ...]) -> np.ndarray:
    """Returns the threat's integer (rows, columns) shifts, shortest first, with shape (shifts, 2).

    A shift is omitted if it exceeds the image's size along an axis, or half of that size if the
    threat wraps, because a shorter shift gives the same image.
    """
    max_length = threat.longest_shift
    max_offsets = [
        int(min(max_length, size // 2 if threat.wraps else size)) for size in image_shape[:2]
    ]
    offsets = [np.arange(-max_offset, max_offset + 1) for max_offset in max_offsets]
    shifts = np.stack(np.meshgrid(*offsets), -1).reshape(-1, 2)
    lengths = np.hypot(*shifts.T)
    return shifts[np.argsort(lengths, kind="stable")[: np.count_nonzero(lengths <= max_length)]]


def _check_range(name: str, value: object) -> Range:
    """Returns a symmetric range as a number, and any other as two changes from the identity."""
    if isinstance(value, tuple | list):
        if len(value) != 2:
            raise InputError(f"{name} must be a number or a pair (low, high), got {value}.")
        low, high = (check_number(name, bound, -math.inf) for bound in value)
        if name in _FACTOR_COMPONENTS and low > 0:
            # Rounding removes the error of the subtraction, so that 0.7 becomes -0.3.
            low, high = (round(factor - 1, 15) for factor in (low, high))
    else:
        high = check_number(name, value)
        low = -high
    if not low <= 0 <= high:
        raise InputError(f"{name}={value} must run from low to high and include the identity.")
    if any(0 < abs(bound) < 1e-6 for bound in (low, high)):
        raise InputError(f"{name}={value} is too small for float32 images. Use 0 or at least 1e-6.")
    min_change, max_change = _RANGE_LIMITS[name]
    if low < min_change or high > max_change:
        hint = "" if name == "rotation" else " 0.3 means 30%."
        raise InputError(
            f"{name}={value} exceeds the limits of {min_change:g} to {max_change:+g}.{hint}"
        )
    return high if low == -high else (low, high)
