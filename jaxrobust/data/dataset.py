"""`Dataset`, and the array type whose rows stay on disk until they are used."""

import concurrent.futures
import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from jaxrobust.runtime.batching import ceil_div

Rows = Any  # A NumPy array or a `LazyArray`.
_MAX_HASHED_ROWS = 100


@dataclasses.dataclass(frozen=True, eq=False)
class LazyArray:
    """An array that reads a row when it is indexed by an integer, and all rows in `np.asarray`.

    Indexing with a slice or an array reads nothing, and returns another `LazyArray`.

    Attributes:
        read_row: Returns the row at an index in the source.
        indices: Shape (N,). Each row's index in the source.
        row_shape: The shape of one row.
        dtype: The dtype of the rows.
    """

    read_row: Callable[..., Any]
    indices: np.ndarray
    row_shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.row_shape

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int | slice | np.ndarray) -> Any:
        indices = self.indices[index]
        if indices.ndim == 0:
            return self.read_row(int(indices))
        return dataclasses.replace(self, indices=indices)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        with concurrent.futures.ThreadPoolExecutor() as pool:
            rows = pool.map(self.read_row, self.indices.tolist())
            return np.fromiter(rows, (dtype or self.dtype, self.row_shape), len(self))

    def astype(self, dtype: np.dtype) -> np.ndarray:
        return np.asarray(self, dtype)

    def compute_digest(self, strict: bool) -> bytes:
        """Returns bytes that identify the rows, from a subset of them. See `Dataset`."""
        return np.asarray(self._select_hashed_rows()).tobytes()

    def _select_hashed_rows(self) -> Self:
        return self[:: ceil_div(len(self), _MAX_HASHED_ROWS)]


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Labelled images. Indexing with a slice, a mask or an array of indices returns a subset.

    Attributes:
        images: Shape (N, H, W, C); uint8, or floats in [0, 1]. A `LazyArray` for image files.
        labels: Shape (N,). Integer class indices; a `LazyArray` for TFDS.
        ids: Shape (N,). Each image's index in the source.
        class_names: The name of each label, if the source has names.
        kind: The type of source, which runs store: "arrays"; "folders" for an image directory,
            which is ordered by class; "tfds", which has lost the published order; or "attacked".
        layout_error: Why the directories that gave `class_names` do not appear to be classes.
    """

    images: Rows
    labels: Rows
    ids: np.ndarray
    class_names: tuple[str, ...] | None = dataclasses.field(default=None, kw_only=True)
    kind: str = dataclasses.field(default="arrays", kw_only=True)
    layout_error: str | None = dataclasses.field(default=None, kw_only=True)

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.images.shape[1:]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: slice | np.ndarray) -> Self:
        return dataclasses.replace(
            self, images=self.images[index], labels=self.labels[index], ids=self.ids[index]
        )

    def get_image(self, image_id: int) -> np.ndarray:
        """Returns the (H, W, C) image with `image_id`. `ids` must be ascending and contain it."""
        return self.images[int(np.searchsorted(self.ids, image_id))]

    def load_into_memory(self) -> Self:
        """Returns the same dataset with NumPy arrays for `images` and `labels`."""
        return dataclasses.replace(
            self, images=np.asarray(self.images), labels=np.asarray(self.labels)
        )

    def remap_labels(self, table: np.ndarray) -> Self:
        """Returns the same images with the labels `table[labels]`, and without class names."""
        if isinstance(self.labels, LazyArray):
            read_label = self.labels.read_row
            labels = dataclasses.replace(
                self.labels, read_row=lambda index: table[read_label(index)]
            )
        else:
            labels = table[self.labels]
        return dataclasses.replace(self, labels=labels, class_names=None)

    def compute_fingerprint(self, strict: bool = True) -> str:
        """Returns a hash of the contents that runs store. Moving or recompressing keeps it.

        It covers all of an array in memory, and up to 100 evenly spaced rows of a `LazyArray`.

        Args:
            strict: Whether it also covers the size of every image file. Training passes False, so
                that it can resume after a corrupt file is repaired.
        """
        digest = hashlib.sha256(repr(self.images.shape).encode())
        for array in (self.images, self.labels, self.ids):
            if isinstance(array, LazyArray):
                digest.update(array.compute_digest(strict))
            else:
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:16]
