import gzip
import pickle
import struct
import tarfile

import numpy as np
import pytest

from jaxrobust import InputError
from jaxrobust.data import load_dataset

CIFAR_BATCH_NAMES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]


def write_mnist(directory, rng):
    """Writes the same images as plain training files and compressed test files."""
    images = rng.integers(256, size=(5, 4, 3, 1), dtype="u1")
    labels = np.uint8([3, 1, 4, 1, 5])
    files = {
        "images-idx3-ubyte": struct.pack(">4I", 2051, 5, 4, 3) + images.tobytes(),
        "labels-idx1-ubyte": struct.pack(">2I", 2049, 5) + labels.tobytes(),
    }
    directory.mkdir()
    for name, contents in files.items():
        (directory / f"train-{name}").write_bytes(contents)
        (directory / f"t10k-{name}.gz").write_bytes(gzip.compress(contents))
    return images, labels


def write_cifar(directory, version, rng):
    """Writes one image in each batch, whose label is the batch's index."""
    images = rng.integers(256, size=(6, 32, 32, 3), dtype="u1")
    directory.mkdir()
    for label, name in enumerate(CIFAR_BATCH_NAMES):
        planes = images[label].transpose(2, 0, 1).reshape(1, -1)
        if version == "bin":
            (directory / f"{name}.bin").write_bytes(bytes([label]) + planes.tobytes())
        else:
            (directory / name).write_bytes(pickle.dumps({b"data": planes, b"labels": [label]}, 3))
    return images, np.arange(6)


@pytest.mark.parametrize(
    ("source", "split"),
    [(".", "train"), ("raw", "test"), ("raw/t10k-images-idx3-ubyte.gz", "train")],
)
def test_load_dataset_reads_mnist_directory_or_file(source, split, tmp_path, rng):
    expected = write_mnist(tmp_path / "raw", rng)
    data = load_dataset(tmp_path / source, split)
    np.testing.assert_equal((data.images, data.labels), expected)


def test_load_dataset_rejects_truncated_idx_file(tmp_path, rng):
    write_mnist(tmp_path / "raw", rng)
    path = tmp_path / "raw/train-images-idx3-ubyte"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="Cannot read"):
        load_dataset(tmp_path, "train")


@pytest.mark.parametrize("version", ["bin", "py"])
def test_load_dataset_reads_cifar_directory_or_archive(version, tmp_path, rng):
    directory = tmp_path / f"cifar-10-batches-{version}"
    images, labels = write_cifar(directory, version, rng)
    with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
        archive.add(directory, directory.name)
    for source in (tmp_path, directory, tmp_path / "cifar.tar.gz"):
        for split, rows in (("train", slice(5)), ("test", slice(5, 6))):
            data = load_dataset(source, split)
            np.testing.assert_equal((data.images, data.labels), (images[rows], labels[rows]))


@pytest.mark.parametrize("version", ["bin", "py"])
def test_load_dataset_names_missing_cifar_batch(version, tmp_path, rng):
    write_cifar(tmp_path / "cifar", version, rng)
    next(tmp_path.glob("cifar/data_batch_3*")).unlink()
    with pytest.raises(InputError, match="lacks CIFAR-10's data_batch_3"):
        load_dataset(tmp_path / "cifar", "train")
