"""The feasible sets of an attack: a ball of images, a ball of perturbations, a parameter box."""

import dataclasses
import math
from typing import ClassVar, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrobust.errors import InputError
from jaxrobust.threats.threat import Threat
from jaxrobust.validation import convert_to_float

_PIXEL_AXES = (1, 2, 3)
_ROUNDING_ERROR = 2.0**-24  # Twice what float32 can add to the perturbation of a pixel in [0, 1].


class Constraint(Protocol):
    """A feasible set for each image of a batch. Arrays of points have a leading image axis."""

    @property
    def norm(self) -> str:
        """The norm that measures a step: "linf" or "l2"."""

    @property
    def radius(self) -> jax.Array | float:
        """The size of the set in that norm, which is the unit of step sizes."""

    def project(self, points: jax.Array, /) -> jax.Array:
        """Returns the nearest feasible points."""

    def sample(self, keys: jax.Array, /) -> jax.Array:
        """Returns a random feasible point for each of `keys`."""

    def direction(self, gradient: jax.Array, /) -> jax.Array:
        """Returns the steepest ascent direction of norm 1, or 0 where `gradient` is 0."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Ball:
    """For each of the NHWC `centres`, the images in [0, 1] within `radius` of it.

    Attributes:
        radius: In pixel units.
        norm: "linf" or "l2".
    """

    centres: jax.Array
    radius: jax.Array | float
    norm: str = dataclasses.field(default="linf", metadata={"static": True})

    @classmethod
    def around(cls, images: ArrayLike, threat: Threat) -> Self:
        """Returns the ball of an L∞ or L₂ `threat` around NHWC `images`."""
        norm, radius = get_norm_and_radius(threat)
        return cls(jnp.clip(convert_to_float(jnp.asarray(images)), 0, 1), jnp.float32(radius), norm)

    def project(self, images: jax.Array) -> jax.Array:
        """Returns the nearest point of the ball to each of `images`.

        Under L∞, float32 rounding can add 6·10⁻⁸ to a pixel's perturbation. A margin for that
        would lose a full grey level wherever the image is later truncated to 8 bits.
        """
        perturbation = images - self.centres
        if self.norm == "linf":
            perturbation = jnp.clip(perturbation, -self.radius, self.radius)
        else:
            perturbation *= self._compute_max_scale(perturbation)
        return jnp.clip(self.centres + perturbation, 0, 1)

    def direction(self, gradient: jax.Array) -> jax.Array:
        """Returns the steepest ascent direction of norm 1, or 0 where `gradient` is 0."""
        return jnp.sign(gradient) if self.norm == "linf" else normalize_l2(gradient)

    def sample(self, keys: jax.Array) -> jax.Array:
        """Returns a random point for each key: uniform for L∞, and at a uniform distance for L₂."""
        perturbation = _sample_unit_ball(keys, self.centres.shape[1:], self.norm)
        return self.project(self.centres + self.radius * perturbation)

    def _compute_max_scale(self, perturbation: jax.Array) -> jax.Array:
        """Returns the factor, up to 1, at which the clipped perturbation has the L₂ budget."""
        rounding_error = _ROUNDING_ERROR * math.sqrt(perturbation[0].size)
        squared_budget = jnp.maximum(self.radius * (1 - 1e-5) - rounding_error, 0) ** 2
        bound_distance = jnp.where(perturbation > 0, 1 - self.centres, self.centres)

        def increase_scale(_: int, scale: jax.Array) -> jax.Array:
            # The set of clipped pixels only grows with the scale, so each iterate is within budget.
            is_clipped = scale * abs(perturbation) >= bound_distance
            clipped_sum = _sum_squares(bound_distance * is_clipped)
            unclipped_sum = _sum_squares(perturbation * ~is_clipped)
            squared_scale = (squared_budget - clipped_sum) / jnp.maximum(unclipped_sum, 1e-30)
            return jnp.sqrt(jnp.clip(squared_scale, scale**2, 1))

        initial_scale = jnp.zeros_like(perturbation, shape=(len(perturbation), 1, 1, 1))
        return jax.lax.fori_loop(0, 6, increase_scale, initial_scale)


@dataclasses.dataclass(frozen=True, eq=False)
class UnclippedBall:
    """The NHWC perturbations whose L₂ norm is at most `radius`, in pixel units.

    This is the ball of `Threat(clip=False)`, where the perturbed image need not be in [0, 1].
    """

    radius: jax.Array | float
    image_shape: tuple[int, ...]
    norm: ClassVar[str] = "l2"

    def project(self, perturbations: jax.Array) -> jax.Array:
        unit_vectors = normalize_l2(perturbations)
        lengths = (perturbations * unit_vectors).sum(_PIXEL_AXES, keepdims=True)
        # The margin covers the rounding of the sum of an image and its perturbation.
        return jnp.minimum(lengths, self.radius * (1 - 1e-4)) * unit_vectors

    def direction(self, gradient: jax.Array) -> jax.Array:
        return normalize_l2(gradient)

    def sample(self, keys: jax.Array) -> jax.Array:
        return self.project(self.radius * _sample_unit_ball(keys, self.image_shape, self.norm))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ParameterBox:
    """The parameter vectors between `low` and `high`, which have the shape (axes,).

    Its L∞ norm measures each axis in units of the axis's width.
    """

    low: jax.Array
    high: jax.Array
    norm: ClassVar[str] = "linf"
    radius: ClassVar[float] = 1.0

    def project(self, points: jax.Array) -> jax.Array:
        return jnp.clip(points, self.low, self.high)

    def direction(self, gradient: jax.Array) -> jax.Array:
        return jnp.sign(gradient) * (self.high - self.low)

    def sample(self, keys: jax.Array) -> jax.Array:
        fractions = jax.vmap(lambda key: jax.random.uniform(key, self.low.shape, jnp.float32))(keys)
        return self.project(self.low + fractions * (self.high - self.low))


def get_norm_and_radius(threat: Threat) -> tuple[str, float]:
    """Returns the norm and the radius of a threat in pixel space. An empty threat has radius 0."""
    if not isinstance(threat, Threat):
        raise InputError(
            f"threat must be a Threat, such as Threat(linf=8 / 255), got {threat!r}.",
            parameter="threat",
        )
    if threat.parts not in ((), ("linf",), ("l2",)):
        raise InputError(
            f"For an attack in pixel space, threat must have either linf or l2 and no other "
            f"component; got {threat}.",
            parameter="threat",
        )
    return ("l2", threat.l2) if threat.l2 else ("linf", threat.linf)


def enforce_budget(ball: Ball, images: np.ndarray) -> np.ndarray:
    """Returns NHWC `images` as float32, with each one outside `ball` replaced by its projection.

    The others are unchanged, since a second projection could round differently. A pixel that is
    not finite is reset to its clean value.
    """
    centres = np.asarray(ball.centres)
    images = np.where(np.isfinite(images), images, centres).astype(np.float32)
    perturbations = np.subtract(images, centres, dtype=float).reshape(len(images), -1)
    if ball.norm == "linf":
        distances = abs(perturbations).max(1) - _ROUNDING_ERROR
    else:
        distances = np.linalg.norm(perturbations, axis=1)
    is_feasible = distances <= float(ball.radius)
    is_feasible &= (images.min(_PIXEL_AXES) >= 0) & (images.max(_PIXEL_AXES) <= 1)
    if is_feasible.all():
        return images
    return np.where(is_feasible[:, None, None, None], images, _project_to_ball(ball, images))


_project_to_ball = jax.jit(Ball.project)


def normalize_l2(vectors: jax.Array) -> jax.Array:
    """Returns NHWC `vectors` scaled to L₂ norm 1 without overflow or underflow. Zero stays zero."""
    max_magnitude = abs(vectors).max(_PIXEL_AXES, keepdims=True)
    scaled = vectors / jnp.where(max_magnitude > 0, max_magnitude, 1)
    return scaled / jnp.sqrt(jnp.maximum(_sum_squares(scaled), 1))


def _sample_unit_ball(keys: jax.Array, image_shape: tuple[int, ...], norm: str) -> jax.Array:
    """Returns a perturbation of norm at most 1 for each key."""

    def sample_perturbation(key: jax.Array) -> jax.Array:
        if norm == "linf":
            return jax.random.uniform(key, image_shape, jnp.float32, -1, 1)
        direction_key, distance_key = jax.random.split(key)
        normal = jax.random.normal(direction_key, (1, *image_shape), jnp.float32)
        return normalize_l2(normal)[0] * jax.random.uniform(distance_key, (), jnp.float32)

    return jax.vmap(sample_perturbation)(keys)


def _sum_squares(vectors: jax.Array) -> jax.Array:
    # Summing in two stages keeps the rounding error of a large image small.
    return jnp.square(vectors).sum((2, 3)).sum(1)[:, None, None, None]
