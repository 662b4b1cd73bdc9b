"""The curves that an image traces in pixel space as it is rotated or scaled."""

import abc
import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxrobust.threats.application import apply_threat
from jaxrobust.transforms import geometric

# Maps an image shape and a parameter to the point that each pixel is read from.
type SourceFunction = Callable[[tuple[int, ...], jax.Array], geometric.Points]


class Piece(NamedTuple):
    """A range of the parameter on which the curve is continuous.

    Attributes:
        low: The minimum parameter.
        high: The maximum parameter.
        mask_factor: The visible pixels are those of an image scaled by this factor. Taking them
            from the piece, and not from the parameter, keeps rounding from moving a sample across
            a jump.
    """

    low: float
    high: float
    mask_factor: float = 1.0


class RenderParameters(NamedTuple):
    """The columns of the float32 row from which a sample is rendered.

    Attributes:
        parameter: The position on the curve: degrees, a zoom factor, or a `Path`'s t.
        mask_factor: `Piece.mask_factor` for the piece that contains the parameter.
        brightness: The constant to add, in pixel units.
    """

    parameter: ArrayLike
    mask_factor: ArrayLike = 1.0
    brightness: ArrayLike = 0.0


@jax.default_matmul_precision("highest")  # An accelerator's default exceeds `Path.rounding`.
def render_sample(
    component: str, path_transform: Callable | None, clip: bool, image: jax.Array, row: jax.Array
) -> jax.Array:
    """Returns the attacked HWC `image`. `rounding_error` counts the operations of this function.

    Args:
        component: "rotation", "scaling" or "path".
        path_transform: The `Path.transform` for the component "path", and otherwise None.
        clip: Whether to clip the result to [0, 1].
        image: The clean image.
        row: (3,) `RenderParameters`.
    """
    parameters = RenderParameters(*row)
    visibility_mask = None
    if component == "scaling":
        visibility_mask = geometric.make_scaling_mask(image.shape, parameters.mask_factor)
    return apply_threat(
        image,
        {component: parameters.parameter, "brightness": parameters.brightness},
        path_transform=path_transform,
        clip=clip,
        visibility_mask=visibility_mask,
    )


def make_visibility_mask(shape: tuple[int, ...], mask_factor: ArrayLike, disc: bool) -> jax.Array:
    """Returns which pixels of a piece the classifier receives, with shape HW1.

    Args:
        shape: The image's (height, width, channels).
        mask_factor: The piece's `Piece.mask_factor`.
        disc: Whether the smoothing applies a circular mask.
    """
    mask = geometric.make_scaling_mask(shape, mask_factor)
    return mask & geometric.disc_mask(shape) if disc else mask


@dataclasses.dataclass(frozen=True)
class Curve(abc.ABC):
    """The images that the threat's `component` gives for parameters from `low` to `high`."""

    component: ClassVar[str]
    low: float
    high: float

    @property
    @abc.abstractmethod
    def identity(self) -> float:
        """The parameter at which nothing changes."""

    def list_pieces(self, shape: tuple[int, ...]) -> list[Piece]:
        """Returns the range split at its jumps, for HWC images of `shape`."""
        return [Piece(self.low, self.high)]

    def compute_distance_to_identity(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Returns the minimum distance of each range [`low`, `high`] from the identity."""
        return np.maximum(0, np.maximum(low - self.identity, self.identity - high))


class Warp(Curve):
    """A bilinear warp that reads the pixel at offset p from A(t)·p."""

    @property
    @abc.abstractmethod
    def source_function(self) -> SourceFunction:
        """The function from the image's shape and t to the points A(t)·p."""

    @property
    def max_radians(self) -> float:
        """The largest absolute angle, on which the rounding error depends."""
        return 0.0

    @property
    def max_zoom(self) -> float:
        """The largest zoom factor, on which the rounding error depends."""
        return 1.0

    @abc.abstractmethod
    def bound_derivatives(self, low: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns bounds on ‖A′(t)‖ and ‖A″(t)‖ for all t ≥ `low`."""

    @abc.abstractmethod
    def split_piece(self, piece: Piece, radius: float, max_displacement: float) -> np.ndarray:
        """Returns the edges of segments that cover `piece`.

        In one segment, the source point of a pixel within `radius` pixels of the centre moves by
        at most `max_displacement` pixels.
        """


class Rotation(Warp):
    """The parameter is the angle in degrees."""

    component = "rotation"
    identity = 0.0

    @property
    def source_function(self) -> SourceFunction:
        return geometric.compute_rotation_source

    @property
    def max_radians(self) -> float:
        return math.radians(max(-self.low, self.high))

    def bound_derivatives(self, low: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        speed = np.full(np.shape(low), math.radians(1))
        return speed, speed**2

    def split_piece(self, piece: Piece, radius: float, max_displacement: float) -> np.ndarray:
        displacement = radius * math.radians(piece.high - piece.low)
        return np.linspace(piece.low, piece.high, 2 + int(displacement / max_displacement))


class Scaling(Warp):
    """The parameter is the zoom factor."""

    component = "scaling"
    identity = 1.0

    @property
    def source_function(self) -> SourceFunction:
        return geometric.compute_scaling_source

    @property
    def max_zoom(self) -> float:
        return self.high

    def list_pieces(self, shape: tuple[int, ...]) -> list[Piece]:
        # A jump belongs to the piece above it. The piece below is closed by its limit.
        jumps = np.unique(geometric.compute_scaling_thresholds(shape))
        edges = [self.low, *jumps[(self.low < jumps) & (jumps <= self.high)], self.high]
        return [
            Piece(low, high, jumps[jumps <= low].max(initial=0))
            for low, high in itertools.pairwise(edges)
        ]

    def bound_derivatives(self, low: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return 1 / low**2, 2 / low**3

    def split_piece(self, piece: Piece, radius: float, max_displacement: float) -> np.ndarray:
        log_step = math.log1p(max_displacement * piece.low / max(radius, 1))
        edge_count = 2 + int(math.log(piece.high / piece.low) / log_step)
        return np.geomspace(piece.low, piece.high, edge_count)
