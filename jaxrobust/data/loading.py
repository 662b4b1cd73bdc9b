"""`load_dataset`, which detects the format of a source and calls its reader."""

import dataclasses
import gzip
import os
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np

from jaxrobust.data.dataset import Dataset
from jaxrobust.data.decoding import EncodedImages
from jaxrobust.data.image_directory import load_image_directory
from jaxrobust.data.mnist_cifar import ImagesAndLabels, read_mnist_or_cifar
from jaxrobust.data.preprocessing import DEFAULT_PREPROCESSING, Preprocessing
from jaxrobust.data.tfds import find_tfds_directory, load_tfds
from jaxrobust.errors import InputError, check_choice
from jaxrobust.validation import check_count, check_images, check_labels

_SPLITS = ("train", "test")
_BUNDLED_PATHS = {
    f"digits:{split}": Path(__file__).parent / "digits" / f"{split}.npz" for split in _SPLITS
}
_MAX_SIZE = 4096
_CORRUPT_FILE_ERRORS = (
    ValueError,
    EOFError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    zlib.error,
    tarfile.TarError,
)


def load_dataset(
    source: str | os.PathLike[str],
    split: str = "test",
    *,
    size: int = 0,
    grey: bool = False,
    preprocessing: Preprocessing = DEFAULT_PREPROCESSING,
    check_layout: bool = True,
) -> Dataset:
    """Returns labelled NHWC images. Those of an image directory or of TFDS are read lazily.

    Args:
        source: An `.npz` file of `images` and `labels`; an image directory, with a subdirectory
            for each class; MNIST's or CIFAR-10's official files; `tfds:NAME` or a prepared TFDS
            directory; "digits:train" or "digits:test".
        split: The split to read, if the source has several.
        size: For an image directory or TFDS, the height and width of the centre crop in pixels.
            0 keeps the original size.
        grey: Whether an image directory gives one channel instead of three.
        preprocessing: The resize and crop that give `size`. Pass a model's `preprocessing`.
        check_layout: Whether to raise InputError if the subdirectories of `source` do not appear
            to be classes, as `seg_train` and `seg_test` do not.
    """
    data = _open_source(source, split, size, grey)
    if check_layout and data.layout_error:
        raise InputError(f"{data.layout_error} If they are classes, pass check_layout=False.")
    return apply_preprocessing(data, preprocessing)


def apply_preprocessing[Data: Dataset](data: Data, preprocessing: Preprocessing) -> Data:
    """Returns `data` with another resize and crop of its image files. Arrays are unchanged."""
    if not isinstance(data.images, EncodedImages):
        return data
    images = data.images.with_preprocessing(preprocessing)
    return data if images is data.images else dataclasses.replace(data, images=images)


def read_npy(path: Path, *, mapped: bool = False) -> np.ndarray:
    """Returns the array in an `.npy` file; if `mapped`, as a read-only memory map."""
    try:
        return np.load(path, mmap_mode="r" if mapped else None, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is corrupt: {error}") from error


def _open_source(source: str | os.PathLike[str], split: str, size: int, grey: bool) -> Dataset:
    """Returns the dataset at `source`, with the default preprocessing."""
    try:
        size = check_count("size", size, 0, _MAX_SIZE)
    except InputError as error:
        raise InputError(str(error), parameter="size") from None
    if tfds_directory := find_tfds_directory(str(source)):
        return load_tfds(tfds_directory, split, size)
    path = _BUNDLED_PATHS.get(str(source)) or Path(source).expanduser()
    if not path.exists():
        raise InputError(
            f"There is no data at {path}. Pass an .npz file, a directory, tfds:NAME, or one of "
            f"{', '.join(_BUNDLED_PATHS)}."
        )
    split = check_choice("split", split, _SPLITS)
    try:
        arrays = read_mnist_or_cifar(path, split)
        if arrays is None and path.is_file():
            arrays = _read_npz(path)
        if arrays is not None:
            images = check_images(arrays[0])
            return Dataset(images, check_labels(arrays[1], len(images)), np.arange(len(images)))
    except _CORRUPT_FILE_ERRORS as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    return load_image_directory(path, size, grey)


def _read_npz(path: Path) -> ImagesAndLabels:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        if not {"images", "labels"} <= set(archive.files):
            raise InputError(
                f"it must contain arrays named images and labels, but has {archive.files}. "
                "Write it with np.savez(path, images=..., labels=...)."
            )
        return archive["images"], archive["labels"]
