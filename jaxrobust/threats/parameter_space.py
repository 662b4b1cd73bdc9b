"""The parameters of a threat's transformations, as a box of vectors for an attack to search."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxrobust.interfaces import ImageShape
from jaxrobust.runtime.compilation import compile_cached
from jaxrobust.runtime.tracing import FingerprintedFunction
from jaxrobust.threats.application import TRANSFORMATION_ORDER, PathTransform, apply_threat
from jaxrobust.threats.threat import Threat, list_shifts
from jaxrobust.validation import round_up_to_float32


class ParameterSpace:
    """A box with one axis for each transformation of a threat, and two for a translation.

    A point is a vector of shape (axes,), and an array of points has shape (points, axes). The
    units are those of `apply_threat`, except that contrast is the logarithm of the factor. An ℓ₂
    or L∞ perturbation has no axis.

    Args:
        threat: A threat with at least one transformation.
        image_shape: The (height, width, channels) of the images to transform.

    Attributes:
        axis_names: The transformation that each axis belongs to.
        low: The lower bound of each axis, rounded inwards to float32.
        high: The upper bound of each axis, likewise.
        identity: The point that leaves an image unchanged.
        render_image: A pytree function from one HWC image and one point to the transformed image.
        render_batch: The compiled function from NHWC images and a point for each to the results.
    """

    def __init__(self, threat: Threat, image_shape: ImageShape) -> None:
        self._threat = threat
        self._shifts = list_shifts(threat, image_shape)
        self.axis_names = _list_axis_names(threat)
        self._is_shift_axis = np.array(self.axis_names) == "translation"
        low, self.identity, high = np.transpose([self._get_bounds(x) for x in self.axis_names])
        self.low = round_up_to_float32(low)
        self.high = -round_up_to_float32(-high)

        options = tuple(self.axis_names), threat.wraps, threat.clips_transformation
        if threat.path is None:
            self.render_image = Partial(_render_point, *options, None)
            self.render_batch = compile_cached(_jit_batch_renderer, *options, None, identity=())
        else:
            self.render_image = Partial(_render_point, *options, Partial(threat.path.transform))
            image, scalar = (jax.ShapeDtypeStruct(x, np.float32) for x in (image_shape, ()))
            transform = FingerprintedFunction.from_trace(
                threat.path.transform, image, scalar, gradient=True
            )
            self.render_batch = compile_cached(
                _jit_batch_renderer, *options, transform, identity=transform.identity
            )

    def interpolate_bounds(self, fractions: np.ndarray) -> np.ndarray:
        """Returns `low + fractions * (high - low)`, for `fractions` of shape (points, axes)."""
        return self.low + fractions * (self.high - self.low)

    def sample_points(self, rng: np.random.RandomState, count: int) -> np.ndarray:
        """Returns `count` uniform points. A shift is uniform over the threat's integer shifts."""
        points = self.interpolate_bounds(rng.random_sample((count, len(self.axis_names))))
        if self._is_shift_axis.any():
            shift_indices = rng.randint(len(self._shifts), size=count)
            points[:, self._is_shift_axis] = self._shifts[shift_indices]
        return points

    def project_points(self, points: np.ndarray) -> np.ndarray:
        """Returns a nearby float32 point within the threat for each row of `points`."""
        points = np.clip(points, self.low, self.high)
        shifts = np.round(points[:, self._is_shift_axis])
        # Rounding can lengthen a shift beyond the limit, so shorten it and truncate it.
        lengths = np.linalg.norm(shifts, axis=1, keepdims=True)
        factors = np.minimum(self._threat.longest_shift / np.maximum(lengths, 1), 1)
        points[:, self._is_shift_axis] = np.trunc(shifts * factors)
        return points.astype(np.float32)

    def describe_point(self, point: np.ndarray) -> dict[str, float | list[int]]:
        """Returns each transformation's value at `point`, with factors for scaling and contrast."""
        values: dict[str, float | list[int]] = {}
        for name, value in zip(self.axis_names, point.tolist(), strict=True):
            if name == "path" and self._threat.path:
                values[self._threat.path.name] = value
            else:
                values[name] = math.exp(value) if name == "contrast" else value
        if self._is_shift_axis.any():
            values["translation"] = point[self._is_shift_axis].astype(int).tolist()
        return values

    def _get_bounds(self, axis_name: str) -> tuple[float, float, float]:
        """Returns the lower bound, the identity and the upper bound of one axis."""
        if axis_name == "path" and (path := self._threat.path):
            return path.low, path.identity, path.high
        if axis_name == "translation":
            return self._shifts.min(), 0, self._shifts.max()
        low, high = self._threat.range(axis_name)
        if axis_name == "contrast":
            return math.log1p(low), 0, math.log1p(high)
        if axis_name == "scaling":
            return 1 + low, 1, 1 + high
        return low, 0, high


def _list_axis_names(threat: Threat) -> list[str]:
    axis_names = []
    for name in TRANSFORMATION_ORDER:
        if name in threat.parts:
            axis_names += [name, name] if name == "translation" else [name]
    return axis_names


def _jit_batch_renderer(
    axis_names: tuple[str, ...], wrap: bool, clip: bool, path_transform: PathTransform | None
) -> Callable[[jax.Array, jax.Array], jax.Array]:
    render_image = functools.partial(_render_point, axis_names, wrap, clip, path_transform)
    return jax.jit(jax.vmap(render_image))


def _render_point(
    axis_names: tuple[str, ...],
    wrap: bool,
    clip: bool,
    path_transform: PathTransform | None,
    image: jax.Array,
    point: jax.Array,
) -> jax.Array:
    """Returns one HWC image transformed by the parameters at `point`."""
    parameters = dict(zip(axis_names, point, strict=True))
    if "translation" in parameters:
        parameters["translation"] = point[axis_names.index("translation") :][:2]
    # The factor is passed even if it is 1: `relight` validates the result of a custom path.
    parameters["contrast"] = jnp.exp(parameters.get("contrast", 0))
    return apply_threat(image, parameters, path_transform=path_transform, wrap=wrap, clip=clip)
