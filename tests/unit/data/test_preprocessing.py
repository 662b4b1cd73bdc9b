import numpy as np
import pytest
from PIL import Image

from jaxrobust.data import Preprocessing, load_dataset
from tests.helpers import write_image_directory


@pytest.mark.parametrize("size", [(500, 375), (97, 301)])
def test_default_preprocessing_matches_resize_and_centre_crop(size, tmp_path, rng):
    image = rng.integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    write_image_directory(tmp_path, image[None], [0])
    width, height = (256 * length // min(size) for length in size)
    left = round((width - 224) / 2)
    top = round((height - 224) / 2)
    resized = np.asarray(Image.fromarray(image).resize((width, height), Image.BILINEAR), int)
    expected = resized[top : top + 224, left : left + 224]
    np.testing.assert_allclose(load_dataset(tmp_path, size=224).images[0], expected, atol=1)


def test_custom_preprocessing_matches_resize_and_centre_crop(tmp_path, rng):
    image = np.uint8(rng.integers(64, 192, size=(75, 100, 3)))
    write_image_directory(tmp_path, image[None], [0])
    resized = Image.fromarray(image).resize((44, 33), Image.Resampling.BICUBIC)  # 32 / 0.95 = 33.7
    data = load_dataset(tmp_path, size=32, preprocessing=Preprocessing(0.95, "bicubic"))
    np.testing.assert_allclose(data.images[0], np.asarray(resized, int)[:32, 6:38], atol=1)


def test_custom_preprocessing_changes_fingerprint(tmp_path):
    write_image_directory(tmp_path, np.zeros((1, 8, 8, 3), "u1"), [0])
    data = load_dataset(tmp_path, size=4, preprocessing=Preprocessing(0.95, "bicubic"))
    assert data.compute_fingerprint() != load_dataset(tmp_path, size=4).compute_fingerprint()


def test_squash_resizes_full_image_and_changes_fingerprint(tmp_path, rng):
    image = rng.integers(256, size=(12, 30, 3), dtype=np.uint8)
    write_image_directory(tmp_path, image[None], [0])
    squashed = load_dataset(tmp_path, size=8, preprocessing=Preprocessing(1, squash=True))
    cropped = load_dataset(tmp_path, size=8, preprocessing=Preprocessing(1))
    expected = Image.fromarray(image).resize((8, 8), Image.BILINEAR)
    np.testing.assert_array_equal(squashed.images[0], expected)
    assert squashed.compute_fingerprint() != cropped.compute_fingerprint()
