import numpy as np
import pytest
from PIL import ExifTags, Image

from jaxrobust import InputError
from jaxrobust.data import load_dataset

ORANGE = (200, 100, 30)


@pytest.fixture
def class_directory(tmp_path):
    """A class whose only image is 6 px wide, 4 px high and orange."""
    directory = tmp_path / "a class"
    directory.mkdir()
    Image.new("RGB", (6, 4), ORANGE).save(directory / "0.jpg", quality=100)
    return directory


def test_load_dataset_converts_every_image_mode_to_rgb(class_directory, tmp_path):
    image = Image.new("RGB", (6, 4), ORANGE)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (4, 6), ORANGE).save(class_directory / "0.jpg", exif=exif, quality=100)
    image.convert("CMYK").save(class_directory / "1.JPG", quality=100)
    image.convert("RGBA").save(class_directory / "2.png")
    image.quantize().save(class_directory / "3.PNG")
    image.save(class_directory / "4.JPEG", "PNG")
    Image.new("L", (6, 4), 90).save(class_directory / "5.jpeg")
    Image.fromarray(np.full((4, 6), 90 * 257, np.uint16)).save(class_directory / "6.png")
    Image.new("RGBA", (6, 4), (0, 0, 0, 0)).save(class_directory / "7.webp", lossless=True)
    colors = np.array([ORANGE] * 5 + [[90] * 3] * 2 + [[255] * 3])
    expected = np.broadcast_to(colors[:, None, None], (8, 4, 6, 3))
    np.testing.assert_allclose(load_dataset(tmp_path).load_into_memory().images, expected, atol=2)


def test_load_dataset_warns_about_unknown_suffix_but_not_system_files(class_directory, tmp_path):
    (tmp_path / ".DS_Store").touch()
    for name in (".DS_Store", "._0.jpg", "Thumbs.db", "8.heic"):
        (class_directory / name).touch()
    with pytest.warns(UserWarning, match=r"^1 file\(s\) .* skipped.*8\.heic"):
        assert len(load_dataset(tmp_path)) == 1


def test_lazy_read_names_truncated_file(class_directory, tmp_path):
    (class_directory / "1.JPG").write_bytes((class_directory / "0.jpg").read_bytes()[:-12])
    with pytest.raises(InputError, match=r"Cannot read .*a class/1\.JPG"):
        load_dataset(tmp_path).load_into_memory()


def test_lazy_read_requires_size_for_images_of_different_sizes(class_directory, tmp_path):
    Image.new("RGB", (9, 9)).save(class_directory / "1.JPG")
    with pytest.raises(InputError, match=r"1\.JPG is 9×9.*size=224") as error:
        load_dataset(tmp_path).load_into_memory()
    assert error.value.parameter == "size"
