"""Reads MNIST's IDX files and CIFAR-10's batch files, as their authors distribute them."""

import gzip
import io
import re
import tarfile
from pathlib import Path

import numpy as np

from jaxrobust.restricted_pickle import load_pickle_data

ImagesAndLabels = tuple[np.ndarray, np.ndarray]  # Shapes (N, H, W, C) and (N,).

_MAX_FILE_BYTES = 2**32
_MNIST_IMAGES_PATTERN = re.compile(r"(.*)images([-.])idx3-ubyte(\.gz)?")
_IDX_UINT8_MAGIC = 0x800  # Plus the number of axes.
_CIFAR_BATCH_NAMES = {
    "train": [f"data_batch_{number}" for number in range(1, 6)],
    "test": ["test_batch"],
}
_CIFAR_IMAGE_BYTES = 3 * 32 * 32


def read_mnist_or_cifar(path: Path, split: str) -> ImagesAndLabels | None:
    """Returns uint8 images and labels, or None if `path` is neither MNIST nor CIFAR-10.

    Args:
        path: An IDX file of images, CIFAR-10's archive, or a directory with either's files.
        split: "train" or "test". An IDX file has only one.

    Raises:
        ValueError: If a file is corrupt, or a CIFAR-10 batch is missing.
    """
    if path.is_file():
        if _MNIST_IMAGES_PATTERN.fullmatch(path.name):
            return _read_mnist(path)
        return _read_cifar_archive(path, split) if path.name.endswith(".tar.gz") else None
    mnist_prefix = "train" if split == "train" else "t10k"
    # The directories that the archives unpack to, and that torchvision uses.
    for directory in (path, path / "raw", *sorted(path.glob("cifar-10-batches-*"))):
        for file in sorted(directory.glob(f"{mnist_prefix}-*")):
            if _MNIST_IMAGES_PATTERN.fullmatch(file.name):
                return _read_mnist(file)
        if batch_files := [*directory.glob("data_batch_?*"), *directory.glob("test_batch*")]:
            split_files = [file for file in batch_files if file.stem in _CIFAR_BATCH_NAMES[split]]
            return _parse_cifar({file.name: file.read_bytes() for file in split_files}, split)
    return None


def _read_mnist(images_path: Path) -> ImagesAndLabels:
    labels_name = _MNIST_IMAGES_PATTERN.sub(r"\1labels\2idx1-ubyte\3", images_path.name)
    return _read_idx(images_path, 3)[..., None], _read_idx(images_path.with_name(labels_name), 1)


def _read_idx(path: Path, axis_count: int) -> np.ndarray:
    open_file = gzip.open if path.suffix == ".gz" else open
    with open_file(path, "rb") as file:
        magic, *shape = np.frombuffer(file.read(4 + 4 * axis_count), ">u4").tolist()
        if magic != _IDX_UINT8_MAGIC + axis_count:
            raise ValueError(f"{path.name} is not an IDX file of bytes with {axis_count} axes")
        if (byte_count := int(np.prod(shape, dtype=float))) > _MAX_FILE_BYTES:
            raise ValueError(f"{path.name} contains more than {_MAX_FILE_BYTES >> 30} GiB")
        # The extra byte makes the reshape fail if the file is too long.
        return np.frombuffer(file.read(byte_count + 1), np.uint8).reshape(shape)


def _read_cifar_archive(path: Path, split: str) -> ImagesAndLabels:
    contents_by_name = {}
    with tarfile.open(path) as archive:
        for entry in archive:
            entry_path = Path(entry.name)
            if entry_path.stem in _CIFAR_BATCH_NAMES[split] and entry.size < _MAX_FILE_BYTES:
                file = archive.extractfile(entry) or io.BytesIO()
                contents_by_name[entry_path.name] = file.read()
    return _parse_cifar(contents_by_name, split)


def _parse_cifar(contents_by_name: dict[str, bytes], split: str) -> ImagesAndLabels:
    """Parses the binary or the pickled batches. A row is a label, then the pixels in CHW order."""
    batches = []
    for name in _CIFAR_BATCH_NAMES[split]:
        if f"{name}.bin" in contents_by_name:
            values = np.frombuffer(contents_by_name[f"{name}.bin"], np.uint8)
            batches.append(values.reshape(-1, 1 + _CIFAR_IMAGE_BYTES))
        elif name in contents_by_name:
            batches.append(_unpickle_batch(name, contents_by_name[name]))
        else:
            raise ValueError(f"it lacks CIFAR-10's {name}")
    rows = np.concatenate(batches)
    images = rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(images), rows[:, 0]


def _unpickle_batch(name: str, contents: bytes) -> np.ndarray:
    """Returns the rows of a pickled batch in the binary version's layout."""
    try:
        batch = load_pickle_data(io.BytesIO(contents), "bytes")
        pixel_bytes = batch[b"data"].state[-1]  # A pickled array's state ends with its buffer.
        pixels = np.frombuffer(pixel_bytes, np.uint8).reshape(-1, _CIFAR_IMAGE_BYTES)
        return np.column_stack([np.array(batch[b"labels"], np.uint8), pixels])
    except Exception as error:  # A corrupt pickle can raise any type.
        raise ValueError(f"{name} is corrupt ({error!r})") from error
