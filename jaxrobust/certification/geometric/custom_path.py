"""A user-defined `Path` in the path test. Its length comes from the user's bound on its speed."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.certification.geometric.arc_length import Arc, PendingArcs
from jaxrobust.certification.geometric.interpolation_cells import choose_block_size
from jaxrobust.certification.geometric.path_accuracy import list_inaccurate_operations
from jaxrobust.certification.geometric.rounding_error import EPSILON
from jaxrobust.certification.geometric.warps import Curve, Piece
from jaxrobust.errors import InputError
from jaxrobust.runtime.compilation import combine_identities, compile_cached
from jaxrobust.runtime.tracing import FingerprintedFunction
from jaxrobust.threats.parametric import Path
from jaxrobust.validation import round_up_to_float32

_SEGMENT_COUNT = 512
_DEFAULT_ROUNDING = 1e-5
# For a speed with inaccurate operations. It covers a product of 13 with the largest documented
# error of a TPU, 6,213 ULPs, or of two that are rounded to bfloat16.
_INACCURATE_SPEED_MARGIN = 0.01
_SCALAR = jax.ShapeDtypeStruct((), np.float32)


@dataclasses.dataclass(frozen=True)
class CustomCurve(Curve):
    """The parameter is the t of `path`."""

    component = "path"
    path: Path

    @property
    def identity(self) -> float:
        return self.path.identity


class CustomArcLengthBound:
    """The `LengthBound` of a `path`, for HWC images of `shape`.

    Raises:
        InputError: If the path's functions have the wrong shape, type or accuracy. Waiting for a
            measurement raises it if the rendered images violate `path.speed`.
    """

    batch_size = 1

    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        self._path = path
        self._shape = shape
        image = jax.ShapeDtypeStruct(shape, np.float32)
        _check_output_types(path, image)
        # The ℓ₂ error of the pixels, which includes adding the brightness.
        self._pixel_error = (_get_rounding(path, image) + 4 * EPSILON) * math.sqrt(math.prod(shape))
        self._speed_factor = 1.0
        if list_inaccurate_operations(path.speed, image, _SCALAR, _SCALAR):
            self._speed_factor += _INACCURATE_SPEED_MARGIN
        low = -round_up_to_float32(-path.low)
        high = round_up_to_float32(path.high)
        self._edges = np.unique(np.linspace(low, high, _SEGMENT_COUNT + 1).astype(np.float32))
        transform = FingerprintedFunction.from_trace(path.transform, image, _SCALAR)
        speed = FingerprintedFunction.from_trace(path.speed, image, _SCALAR, _SCALAR)
        identity = combine_identities(transform.identity, speed.identity)
        self._measure = compile_cached(_build_measurement, transform, speed, identity=identity)

    def start_batch(self, images: np.ndarray) -> list[PendingArcs]:
        measurements = [self._measure(image, self._edges) for image in images]
        return [functools.partial(self._integrate_speeds, squares) for squares in measurements]

    def bound_rounding_error(self, image: np.ndarray, arcs: list[Arc]) -> float:
        """Returns a bound on the ℓ₂ error from rounding a rendering's parameter and its pixels."""
        (arc,) = arcs
        max_speed = (np.diff(arc.length) / np.diff(arc.parameters)).max()
        return float(EPSILON * abs(arc.parameters).max() * max_speed) + self._pixel_error

    def _integrate_speeds(self, squares: jax.Array) -> list[Arc]:
        """Returns the path's single arc, from the result of `_measure_segments`."""
        speeds, chords, distances = np.sqrt(np.asarray(squares).sum(2, float)).T
        if not np.isfinite(speeds + chords).all():
            raise InputError(f"The speed or the image of {self._path} is not finite somewhere.")
        edges = self._edges.astype(float)
        # The margins are those of `ArcLengthBound`, and more for the arithmetic of `path.speed`.
        speeds = speeds * (1 + (self._shape[1] * self._shape[2] + 256) * EPSILON) + 1e-7
        lengths = self._speed_factor * speeds * np.diff(edges)
        self._check_distances(edges[:-1], edges[1:], chords, lengths)
        # Rounding could hide a wrong speed within a short segment, but not along the entire path.
        self._check_distances(edges[[0] * len(lengths)], edges[1:], distances, lengths.cumsum())
        return [Arc(Piece(self._path.low, self._path.high), edges, np.append(0, lengths.cumsum()))]

    def _check_distances(
        self, starts: np.ndarray, stops: np.ndarray, distances: np.ndarray, bounds: np.ndarray
    ) -> None:
        """Raises InputError if a distance between two rendered images exceeds its bound."""
        violations = np.flatnonzero(distances > 1.001 * bounds + 2 * self._pixel_error)
        if len(violations):
            index = violations[0]
            raise InputError(
                f"The speed of {self._path} is too low, or the path jumps: from "
                f"t={starts[index]:g} to {stops[index]:g} an image moves by {distances[index]:.4g} "
                f"in ℓ₂, and the bound allows {bounds[index]:.4g}."
            )


def _check_output_types(path: Path, image: jax.ShapeDtypeStruct) -> None:
    """Raises InputError if `path.transform` or `path.speed` returns a wrong shape or dtype."""
    output = jax.eval_shape(path.transform, image, _SCALAR)
    if output.shape != image.shape:
        raise InputError(
            f"{path}'s transform must keep the shape {image.shape}, got {output.shape}."
        )
    if output.dtype != np.float32:
        raise InputError(f"{path}'s transform must return float32, got {output.dtype}.")
    speed = jax.eval_shape(lambda *x: jnp.asarray(path.speed(*x)), image, _SCALAR, _SCALAR)
    if speed.shape not in ((), image.shape):
        raise InputError(
            f"{path}'s speed must be one number or have the image's shape, {image.shape}; "
            f"got {speed.shape}."
        )


def _get_rounding(path: Path, image: jax.ShapeDtypeStruct) -> float:
    """Returns `path.rounding`, or the default if that covers the operations of `path.transform`."""
    if path.rounding is not None:
        return path.rounding
    if operations := list_inaccurate_operations(path.transform, image, _SCALAR):
        raise InputError(
            f"The transform of {path} uses {', '.join(operations)}, whose error on this device can "
            f"exceed the default rounding={_DEFAULT_ROUNDING:g}. Remove those operations, or pass "
            "Path(..., rounding=) with a bound on the error of a pixel. The relative error of one "
            "division, exp or log on a TPU is up to 7.5e-4, and that of bfloat16 is 4e-3."
        )
    return _DEFAULT_ROUNDING


def _build_measurement(transform: Callable, speed: Callable) -> Callable[..., jax.Array]:
    return jax.jit(functools.partial(_measure_segments, transform, speed))


@jax.default_matmul_precision("highest")  # As in `render_sample`.
def _measure_segments(
    transform: Callable, speed: Callable, image: jax.Array, edges: jax.Array
) -> jax.Array:
    """Returns each segment's squared speed bound, chord and distance from the start of the path.

    The shape is (segments, 3, height): the host adds up the rows of pixels in float64.
    """
    first_image = transform(image, edges[0])

    def measure_segment(ends: jax.Array) -> jax.Array:
        bound = jnp.asarray(speed(image, *ends), jnp.float32)
        if not bound.shape:
            bound = jnp.zeros_like(image).at[0, 0, 0].set(bound)
        before, after = (transform(image, end) for end in ends)
        return jnp.square(jnp.stack([bound, after - before, after - first_image])).sum((2, 3))

    ends = jnp.stack([edges[:-1], edges[1:]], axis=1)
    return jax.lax.map(measure_segment, ends, batch_size=choose_block_size(image.shape))
