import numpy as np
import pytest
from PIL import Image

from jaxrobust import InputError
from jaxrobust.data.corruptions import load_corruptions


@pytest.fixture
def imagenet_c(tmp_path):
    for source, offset in (("weather/fog/5", 13), ("snow/5", 6)):
        for index, name in enumerate(["n02/a.JPEG", "n01/c.JPEG", "n01/b.JPEG"]):
            path = tmp_path / source / name
            path.parent.mkdir(parents=True, exist_ok=True)
            image = Image.new("L", (8, 8), 40 * index + offset)
            image.convert("L" if index else "RGB").save(path)
    (tmp_path / "snow/5/n01/.DS_Store").touch()
    return tmp_path


def test_load_corruptions_selects_severity_from_arrays(tmp_path, rng):
    images = rng.integers(256, size=(15, 4, 4, 3), dtype=np.uint8)
    np.save(tmp_path / "labels.npy", np.tile([2, 0, 1], 5))
    np.save(tmp_path / "fog.npy", images)
    data = load_corruptions(tmp_path, ["fog"], 2)
    assert data.labels.tolist() == [2, 0, 1]
    np.testing.assert_array_equal(data.read_images("fog"), images[3:6])


def test_load_corruptions_reads_directories_in_sorted_order(imagenet_c):
    data = load_corruptions(imagenet_c, ["fog", "snow"], 5)
    assert data.labels.tolist() == [0, 0, 1]
    np.testing.assert_allclose(data[1:].read_images("fog").mean((1, 2, 3)), [53, 13], atol=1)


def test_load_corruptions_names_missing_corruption(imagenet_c):
    with pytest.raises(InputError, match="lacks the corruptions spatter"):
        load_corruptions(imagenet_c, ["fog", "spatter"], 5)


def test_load_corruptions_rejects_directories_with_different_files(imagenet_c):
    (imagenet_c / "snow/5/n01/b.JPEG").unlink()
    with pytest.raises(InputError, match=r"differ in 1 file\(s\), such as n01/b"):
        load_corruptions(imagenet_c, ["fog", "snow"], 5)


def test_read_images_names_truncated_file(imagenet_c):
    path = imagenet_c / "snow/5/n01/b.JPEG"
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match=r"Cannot read .*b\.JPEG"):
        load_corruptions(imagenet_c, ["snow"], 5).read_images("snow")
