"""Hashes of single test images, for data whose fingerprint covers only a sample of them."""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np

from jaxrobust.data.corruptions import CorruptedDataset
from jaxrobust.data.dataset import Dataset, LazyArray
from jaxrobust.data.decoding import EncodedImages
from jaxrobust.data.loading import read_npy


def hash_images(data: Dataset) -> dict[str, str]:
    """Returns a hash of each image's stored bytes, by id. Nothing is decoded.

    It is empty for images in memory, all of which `data.compute_fingerprint()` covers.
    """
    sources = _list_byte_sources(data)
    if not sources:
        return {}
    digests = {}
    for image_id, *contents in zip(data.ids.tolist(), *sources, strict=True):
        digests[str(image_id)] = hashlib.sha256(b"".join(contents)).hexdigest()[:16]
    return digests


def _list_byte_sources(data: Dataset) -> list[Iterable[bytes]]:
    """Returns, for each version of the images, an iterable of each image's bytes."""
    images = data.images
    if isinstance(data, CorruptedDataset):
        return [_read_corrupted_images(data, corruption) for corruption in data.sources]
    if isinstance(images, EncodedImages):
        return [map(images.files.read_bytes, images.indices.tolist())]
    if isinstance(images, LazyArray):
        return [(np.asarray(images[index]).tobytes() for index in range(len(images)))]
    return []


def _read_corrupted_images(data: CorruptedDataset, corruption: str) -> Iterator[bytes]:
    source = data.sources[corruption]
    if source.suffix != ".npy":
        return ((source / name).read_bytes() for name in data.images)
    array = np.asarray(read_npy(source, mapped=True))
    return (array[index].tobytes() for index in data.images)
