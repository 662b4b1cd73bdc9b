"""Decodes image files to pixels, singly or as a lazy array."""

import dataclasses
import functools
import hashlib
import io
from typing import Protocol, Self

import numpy as np
from PIL import ExifTags, Image

from jaxrobust.data.dataset import LazyArray
from jaxrobust.data.preprocessing import DEFAULT_PREPROCESSING, Preprocessing
from jaxrobust.errors import InputError

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_TRANSPOSE_BY_ORIENTATION: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageFiles(Protocol):
    """Random access to the encoded images of a source."""

    def get_name(self, index: int) -> str:
        """Returns the name of an image, for error messages."""

    def read_bytes(self, index: int) -> bytes:
        """Returns an encoded image."""

    def encode_sizes(self, indices: np.ndarray) -> bytes:
        """Returns the files' sizes or their total: cheap to get, and changed by most edits."""


@dataclasses.dataclass(frozen=True, eq=False)
class EncodedImages(LazyArray):
    """A lazy uint8 array of shape (N, H, W, C) that decodes each image when it is read.

    Attributes:
        read_row: Also takes an optional `np.random.RandomState`, which selects a random crop.
        files: The encoded images.
        size: The height and width of the crop in pixels, or 0 for no resize or crop.
        preprocessing: The resize and crop that give `size`.
    """

    files: ImageFiles
    size: int
    preprocessing: Preprocessing

    @classmethod
    def from_files(
        cls,
        files: ImageFiles,
        image_count: int,
        size: int,
        grey: bool,
        preprocessing: Preprocessing = DEFAULT_PREPROCESSING,
    ) -> Self:
        """Returns the first `image_count` of `files`, with 1 channel if `grey` and otherwise 3.

        With a `size` of 0, every image must have the size of the first.
        """

        def decode_file(index: int) -> Image.Image:
            return decode_image(files.read_bytes(index), files.get_name(index), grey)

        width, height = (size, size) if size else decode_file(0).size

        def read_row(index: int, random: np.random.RandomState | None = None) -> np.ndarray:
            image = decode_file(index)
            if size:
                image = preprocessing.resize_image(image, size, random)
            elif image.size != (width, height):
                raise InputError(
                    f"{files.get_name(index)} is {image.width}×{image.height}, but the first image "
                    f"is {width}×{height}. Resize them to one size, such as size=224.",
                    parameter="size",
                )
            return np.atleast_3d(np.asarray(image))

        row_shape = (height, width, 1 if grey else 3)
        indices = np.arange(image_count)
        return cls(read_row, indices, row_shape, np.dtype(np.uint8), files, size, preprocessing)

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        """Returns the same images with another resize and crop, unless `size` is 0."""
        if not self.size or preprocessing == self.preprocessing:
            return self
        grey = self.row_shape[2] == 1
        images = self.from_files(self.files, 0, self.size, grey, preprocessing)
        return dataclasses.replace(images, indices=self.indices)

    def compute_digest(self, strict: bool) -> bytes:
        """Returns a hash of a subset of the files, followed if `strict` by the sizes of all."""
        return self._subset_digest + self._encoded_sizes if strict else self._subset_digest

    @functools.cached_property
    def _encoded_sizes(self) -> bytes:
        return self.files.encode_sizes(self.indices)

    @functools.cached_property
    def _subset_digest(self) -> bytes:
        subset = self._select_hashed_rows()
        np.asarray(subset)  # Raises for a corrupt file, which must not enter the hash.
        digest = hashlib.sha256(repr(self.size).encode())
        if self.preprocessing != DEFAULT_PREPROCESSING:  # Stored digests omit the default.
            digest.update(
                b"%r %r" % (self.preprocessing.crop_fraction, self.preprocessing.interpolation)
            )
        if self.preprocessing.squash:
            digest.update(b"squash")
        for index in subset.indices.tolist():
            digest.update(self.files.read_bytes(index))
        return digest.digest()


def decode_image(contents: bytes, name: str, grey: bool = False) -> Image.Image:
    """Returns an 8-bit image, with its EXIF orientation applied and composited over white.

    Args:
        contents: The bytes of an image file.
        name: The file's name, for error messages.
        grey: Whether the result has mode "L" instead of "RGB".
    """
    try:
        image: Image.Image = Image.open(io.BytesIO(contents), formats=_FORMATS)
        image.load()  # Applies and removes a TIFF's orientation.
        # ImageOps.exif_transpose also serialises the other tags, and fails on a mistyped one.
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        if orientation in _TRANSPOSE_BY_ORIENTATION:
            image = image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])
        if image.mode.startswith(("I", "F")):
            values = np.asarray(image)
            if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
                raise ValueError("its values have no known range. Save it in 8 or 16 bits.")
            image = Image.fromarray(np.rint(values / 257).astype(np.uint8))
        if image.has_transparency_data:
            background = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(background, image.convert("RGBA"))
        return image.convert("L" if grey else "RGB")
    except Image.UnidentifiedImageError as error:
        raise InputError(
            f"Cannot read {name}: its format is not one of {', '.join(_FORMATS)}."
        ) from error
    except Exception as error:  # Pillow's parsers raise many types for a corrupt file.
        raise InputError(f"Cannot read {name}: {error}") from error
