"""The resize and crop that bring a decoded image to a model's input size."""

import dataclasses
import math

import numpy as np
from PIL import Image

from jaxrobust.errors import check_choice
from jaxrobust.validation import check_number

CropBox = tuple[float, float, float, float]  # Left, top, right and bottom, in source pixels.

_DEFAULT_CROP_FRACTION = 224 / 256
_FILTERS = {resampling.name.lower(): resampling for resampling in Image.Resampling}


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How an image file is resized and cropped. The defaults are torchvision's for ImageNet.

    Attributes:
        crop_fraction: The centre crop's size divided by the smaller of the image's height and
            width; timm's `crop_pct`.
        interpolation: The name of one of Pillow's filters, such as "bicubic".
        squash: Whether the image is first resized to a square, which changes its aspect ratio.
    """

    crop_fraction: float = _DEFAULT_CROP_FRACTION
    interpolation: str = "bilinear"
    squash: bool = False

    def __post_init__(self) -> None:
        fraction = check_number("crop_fraction", self.crop_fraction, 0.01, 1)
        object.__setattr__(self, "crop_fraction", fraction)
        check_choice("interpolation", self.interpolation, _FILTERS)

    def resize_image(
        self, image: Image.Image, size: int, random: np.random.RandomState | None = None
    ) -> Image.Image:
        """Returns a `size` × `size` crop: the central one, or one sampled from `random`."""
        if random is None:
            box = self._compute_centre_box(*image.size, size)
        else:
            box = _sample_box(*image.size, random)
        return image.resize((size, size), _FILTERS[self.interpolation], box)

    def _compute_centre_box(self, width: int, height: int, size: int) -> CropBox:
        """Returns the region that torchvision's Resize and then CenterCrop keep."""
        # timm rounds down. Stored runs depend on the default's rounding to nearest.
        to_integer = round if self.crop_fraction == _DEFAULT_CROP_FRACTION else math.floor
        min_resized_length = to_integer(size / self.crop_fraction)
        edges = []
        for length in (width, height):
            resized = min_resized_length * length // (length if self.squash else min(width, height))
            offset = round((resized - size) / 2)
            edges.append([offset * length / resized, (offset + size) * length / resized])
        (left, right), (top, bottom) = edges
        return left, top, right, bottom


DEFAULT_PREPROCESSING = Preprocessing()


def _sample_box(width: int, height: int, random: np.random.RandomState) -> CropBox:
    """Returns Szegedy et al.'s crop: 8% to 100% of the area, with aspect ratio 3/4 to 4/3."""
    for _ in range(10):
        area = width * height * random.uniform(0.08, 1)
        ratio = (4 / 3) ** random.uniform(-1, 1)
        box_width = math.sqrt(area * ratio)
        box_height = math.sqrt(area / ratio)
        if box_width <= width and box_height <= height:
            left = random.uniform(0, width - box_width)
            top = random.uniform(0, height - box_height)
            return left, top, left + box_width, top + box_height
    # The fallback is the largest central crop with such an aspect ratio.
    box_width = min(width, height * 4 / 3)
    box_height = min(height, width * 4 / 3)
    return (
        (width - box_width) / 2,
        (height - box_height) / 2,
        (width + box_width) / 2,
        (height + box_height) / 2,
    )
