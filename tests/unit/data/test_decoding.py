import io
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from jaxrobust import InputError
from jaxrobust.data.decoding import decode_image


def encode_image(image, file_format, **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
def test_decode_image_matches_pillow_for_every_orientation(file_format, rng):
    image = Image.fromarray(np.uint8(rng.integers(256, size=(4, 6, 3))))
    exif = Image.Exif()
    for orientation in range(1, 9):
        exif[ExifTags.Base.Orientation] = orientation
        contents = encode_image(image, file_format, exif=exif)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(contents)))
        np.testing.assert_array_equal(decode_image(contents, "photo"), expected)


def test_decode_image_applies_orientation_despite_mistyped_exif_tag():
    # Orientation 6, and XResolution as text where a rational is required.
    entries = struct.pack("<HHII", 0x112, 3, 1, 6) + struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    contents = encode_image(Image.new("RGB", (4, 6)), "JPEG", exif=exif)
    assert decode_image(contents, "photo.jpg").size == (6, 4)


def test_decode_image_names_file_for_any_parser_error(monkeypatch):
    contents = encode_image(Image.new("RGB", (4, 6)), "PNG")
    monkeypatch.setattr(Image.Image, "getexif", lambda _: struct.unpack("I", b""))
    with pytest.raises(InputError, match=r"Cannot read photo\.png"):
        decode_image(contents, "photo.png")
