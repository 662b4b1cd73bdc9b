"""A threat along a curve, a smoothing that covers it, and how far an attack shifts the noise."""

import dataclasses
import math

import numpy as np
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from jaxrobust.certification.base import ExecutorFactory, Request
from jaxrobust.certification.clipping import make_error_with_clip_hint, make_saturating_path
from jaxrobust.certification.geometric.custom_path import CustomCurve
from jaxrobust.certification.geometric.rounding_error import MAX_IMAGE_SIZE
from jaxrobust.certification.geometric.warps import (
    Curve,
    RenderParameters,
    Rotation,
    Scaling,
    render_sample,
)
from jaxrobust.certification.result import Span
from jaxrobust.defenses import Smoothing
from jaxrobust.errors import InputError
from jaxrobust.sampling.forward import ForwardExecutor
from jaxrobust.threats.threat import Threat


@dataclasses.dataclass(frozen=True)
class GeometricProblem:
    """What is to be certified, for images of one shape. `make_geometric_problem` checks it.

    Attributes:
        threat: The attacks to cover.
        smoothing: Gaussian pixel and brightness noise.
        alpha: The permitted probability of a false statement about one image.
        image_shape: (height, width, channels).
        curve: The threat's primary component.
        brightness_range: The (low, high) of the brightness that is added after `curve`.
        brightness_std: The standard deviation of the brightness noise, or 0.
    """

    threat: Threat
    smoothing: Smoothing
    alpha: float
    image_shape: tuple[int, ...]
    curve: Curve
    brightness_range: tuple[float, float]
    brightness_std: float

    @property
    def clip(self) -> bool:
        """Whether the image is clipped to [0, 1] after the curve and the brightness.

        Clipping never increases a distance, so the curve's length and rounding error remain upper
        bounds.
        """
        return self.threat.clips_transformation

    @property
    def render(self) -> Partial:
        """The function from an image and a row of `RenderParameters` to the attacked image."""
        path_transform = None
        if isinstance(self.curve, CustomCurve):
            path_transform = Partial(self.curve.path.transform)
        return Partial(render_sample, self.curve.component, path_transform, self.clip)

    @property
    def brightness_scale(self) -> float:
        """The change of brightness that shifts the noise by at most one standard deviation.

        A clipped change is not constant over the image, so brightness noise does not cover it. It
        moves each value by at most the unclipped change, which the pixel noise covers.
        """
        if self.clip:
            return self.smoothing.pixel / math.sqrt(math.prod(self.image_shape))
        return self.brightness_std

    def build_executor(self, make_executor: ExecutorFactory) -> ForwardExecutor:
        """Returns an executor that renders each sample before it smooths and classifies it."""
        return make_executor(
            self.smoothing,
            typical_request_size=400,
            render=self.render,
            neutral_parameters=RenderParameters(self.curve.identity),
        )

    def split_brightness(self, band_count: int) -> tuple[np.ndarray, float]:
        """Returns the centres and the half-width of `band_count` equal bands of brightness."""
        low, high = self.brightness_range
        half_width = (high - low) / (2 * band_count)
        return low + half_width * (2 * np.arange(band_count) + 1), half_width

    def bound_shift(self, distance: ArrayLike, brightness_distance: float) -> np.ndarray:
        """Returns the maximum shift from a sample to an attack, in standard deviations of noise.

        The attack also adds the threat's ℓ₂ perturbation.

        Args:
            distance: Bounds the ℓ₂ distance between their images on the curve.
            brightness_distance: Bounds the difference between their brightnesses.
        """
        pixel_shift = (np.asarray(distance, float) + self.threat.l2) / self.smoothing.pixel
        brightness_shift = brightness_distance / self.brightness_scale if brightness_distance else 0
        # A clipped change of brightness shifts the pixel noise too, possibly in the same direction.
        combine = np.add if self.clip else np.hypot
        return combine(pixel_shift, brightness_shift) * (1 + 1e-6)  # The device rounds both scales.


def is_geometric(threat: Threat) -> bool:
    """Returns whether `threat` is one curve, alone or with brightness and ℓ₂."""
    components = set(threat.parts) - {"brightness", "l2"}
    return components in ({"rotation"}, {"scaling"}, {"path"}) or bool(make_saturating_path(threat))


def make_geometric_problem(request: Request) -> GeometricProblem:
    """Returns the problem for a `request` whose threat `is_geometric`.

    Raises:
        InputError: If the smoothing does not cover the threat, or the images are too large.
    """
    threat = request.threat
    smoothing = request.smoothing
    assert smoothing is not None
    brightness_std = smoothing.brightness
    if set(smoothing.laws) - {"pixel", "brightness"} or not isinstance(brightness_std, float):
        raise make_error_with_clip_hint(
            f"{threat} takes Gaussian pixel and brightness noise alone, such as "
            f"Smoothing(pixel=0.12), not {smoothing}.",
            threat,
        )
    if smoothing.pixel < 1e-3:
        raise make_error_with_clip_hint(
            f"Certifying {threat} needs pixel noise of at least 0.001, "
            "such as Smoothing(pixel=0.12).",
            threat,
        )
    saturating_path = make_saturating_path(threat)
    low, high = (0.0, 0.0) if saturating_path else threat.range("brightness")
    if high > low and not (brightness_std or threat.clip):
        raise InputError(
            f"Certifying {threat} needs brightness noise, such as "
            f"Smoothing(pixel={smoothing.pixel:g}, brightness={max(-low, high):g})."
        )
    shape = request.image_shape
    if max(shape[:2]) > MAX_IMAGE_SIZE:
        raise InputError(
            f"certify takes images with a height and width of up to {MAX_IMAGE_SIZE} px, got shape "
            f"{shape}."
        )
    span = Span.from_threat(threat)
    curve: Curve
    if path := threat.path or saturating_path:
        curve = CustomCurve(span.low, span.high, path)
    elif threat.rotation:
        curve = Rotation(span.low, span.high)
    else:
        curve = Scaling(span.low, span.high)
    return GeometricProblem(
        threat, smoothing, request.alpha, shape, curve, (low, high), brightness_std
    )
