"""Reads CIFAR-10-C and ImageNet-C (Hendrycks and Dietterich, ICLR 2019) as they are distributed."""

import concurrent.futures
import dataclasses
import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxrobust.data.dataset import Dataset
from jaxrobust.data.decoding import decode_image
from jaxrobust.data.image_directory import list_image_directory
from jaxrobust.data.loading import read_npy
from jaxrobust.errors import InputError
from jaxrobust.validation import check_count, check_images, check_labels

STANDARD_CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
_SEVERITY_COUNT = 5


@dataclasses.dataclass(frozen=True, eq=False)
class CorruptedDataset(Dataset):
    """A test set under several corruptions. `read_images` reads the pixels from disk.

    Attributes:
        images: Shape (N,). Each image's row index or relative path, the same in every source.
        sources: Each corruption's `.npy` file or image directory, by name.
    """

    sources: dict[str, Path]

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self[:1].read_images(next(iter(self.sources))).shape[1:]

    def read_images(self, corruption: str) -> np.ndarray:
        """Returns the (N, H, W, C) images under `corruption`, which is a key of `sources`."""
        source = self.sources[corruption]
        if source.suffix == ".npy":
            return check_images(read_npy(source, mapped=True)[self.images])
        paths = [source / relative_path for relative_path in self.images]
        with concurrent.futures.ThreadPoolExecutor() as pool:
            return check_images(list(pool.map(_read_image_file, paths)))

    def compute_fingerprint(self, strict: bool = True) -> str:
        """Returns a hash of the locations, the labels, and each corruption's first image."""
        digest = hashlib.sha256(super().compute_fingerprint().encode())
        for corruption in self.sources:
            digest.update(self[:1].read_images(corruption).tobytes())
        return digest.hexdigest()[:16]


def load_corruptions(
    directory: str | Path, names: Sequence[str], severity: int
) -> CorruptedDataset:
    """Returns a corruption benchmark, without reading its images.

    Args:
        directory: Where the benchmark's archives were unpacked.
        names: The corruptions to include.
        severity: From 1 to 5.
    """
    root = Path(directory).expanduser()
    severity = check_count("severity", severity, 1, _SEVERITY_COUNT)
    label_files = [*root.glob("labels.npy")] or sorted(root.glob("*/labels.npy"))
    if len(label_files) > 1:
        raise InputError(
            f"{root} contains several benchmarks. Name one, such as {label_files[0].parent}."
        )
    sources = {}
    for name in names:
        if label_files:
            candidates = [label_files[0].parent / f"{name}.npy"]
        else:
            parents = (root, *sorted(root.glob("*/")))
            candidates = [parent / name / str(severity) for parent in parents]
        if source := next(filter(Path.exists, candidates), None):
            sources[name] = source
    if missing_names := [name for name in names if name not in sources]:
        raise InputError(
            f"{root} lacks the corruptions {', '.join(missing_names)}. It must contain labels.npy "
            f"and each NAME.npy, as CIFAR-10-C does, or NAME/{severity}/CLASS/*.JPEG, as "
            "ImageNet-C does."
        )
    if label_files:
        return _load_array_sources(label_files[0], sources, severity)
    return _load_directory_sources(sources)


def _load_array_sources(
    label_file: Path, sources: dict[str, Path], severity: int
) -> CorruptedDataset:
    """Loads CIFAR-10-C's layout, where each file concatenates the test set at every severity."""
    labels = read_npy(label_file, mapped=True)
    image_count = len(labels) // _SEVERITY_COUNT
    expected_labels = np.tile(labels[:image_count], _SEVERITY_COUNT)
    if not image_count or not np.array_equal(labels, expected_labels):
        raise InputError(f"{label_file} must have the same labels for each of five severities.")
    for path in sources.values():
        if (row_count := len(read_npy(path, mapped=True))) != len(labels):
            raise InputError(f"{path} has {row_count} images, but there are {len(labels)} labels.")
    ids = np.arange(image_count)
    row_indices = (severity - 1) * image_count + ids
    labels = check_labels(labels[:image_count], image_count)
    return CorruptedDataset(row_indices, labels, ids, sources)


def _load_directory_sources(sources: dict[str, Path]) -> CorruptedDataset:
    """Loads ImageNet-C's layout. An image's id is its index in sorted order."""
    first_source, *other_sources = sources.values()
    listing = list_image_directory(first_source)
    for source in other_sources:
        if unmatched_paths := sorted({*listing.paths} ^ {*list_image_directory(source).paths}):
            raise InputError(
                f"{first_source} and {source} differ in {len(unmatched_paths)} file(s), such as "
                f"{unmatched_paths[0]}."
            )
    return CorruptedDataset(
        np.array(listing.paths),
        listing.labels,
        np.arange(len(listing.paths)),
        sources,
        class_names=listing.class_names,
        kind="folders",
    )


def _read_image_file(path: Path) -> np.ndarray:
    return np.asarray(decode_image(path.read_bytes(), str(path)))
