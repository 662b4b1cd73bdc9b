"""Parses the three file formats of `torch.save`, without PyTorch and without running any code.

They are a tar archive (PyTorch 0.1), a sequence of pickles (up to 1.5) and a zip archive.
"""

import collections
import functools
import io
import struct
import tarfile
import zipfile
from collections.abc import Callable, Hashable
from typing import IO, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxrobust.errors import InputError
from jaxrobust.models.importers.messages import MODULE_ROUTE
from jaxrobust.restricted_pickle import load_pickle_data

StorageReader = Callable[[Any], bytes]  # Returns the buffer of the storage with a key.

_MAX_BYTES = 2**33
_SEQUENCE_MAGIC = 0x1950A86A20F9469CFC6C  # The first of a sequence of pickles.
_TAR_MAGIC_OFFSET = 257
_DTYPE_BY_TYPE_PREFIX: dict[str, Any] = {
    "Float": np.float32,
    "Double": np.float64,
    "Half": np.float16,
    "BFloat16": jnp.bfloat16,
    "Long": np.int64,
    "Int": np.int32,
    "Short": np.int16,
    "Char": np.int8,
    "Byte": np.uint8,
    "Bool": np.bool_,
}


class _Storage(NamedTuple):
    """A buffer's key and dtype. A view of another storage starts `offset` elements into it."""

    key: Hashable
    dtype: np.dtype
    offset: int = 0


class PickledTensor:
    """Replaces a `Tensor`, a `Parameter` or a `Variable`. It references its data by key.

    Attributes:
        storage: The buffer that contains the elements.
        offset: The index in `storage` of the first element.
        shape: The size of each axis.
        strides: The step along each axis, in elements.
    """

    storage: _Storage
    offset: int
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...]

    def __init__(self, *fields: Any) -> None:
        self.__setstate__(fields)

    def __setstate__(self, state: Any) -> None:
        """Takes a tuple that starts with the four attributes, or with the tensor to wrap."""
        match state:
            case (PickledTensor() as tensor, *_):
                vars(self).update(vars(tensor))
            case (_Storage() as storage, offset, shape, strides, *_):
                self.storage = storage
                self.offset = offset
                self.shape = tuple(shape)
                self.strides = tuple(strides)

    def read_array(self, read_storage: StorageReader) -> np.ndarray:
        """Returns a view of the storage's buffer, or raises ValueError if it is out of bounds."""
        key, dtype, storage_offset = self.storage
        buffer = read_storage(key)
        if not buffer and all(self.shape):  # NumPy checks the bounds of any other buffer.
            raise ValueError(f"storage {key} is empty")
        strides = [stride * dtype.itemsize for stride in self.strides]
        byte_offset = (storage_offset + self.offset) * dtype.itemsize
        return np.ndarray(self.shape, dtype, buffer, byte_offset, strides)


_SUBSTITUTES: dict[str, object] = {
    "collections.OrderedDict": collections.OrderedDict,
    "torch._utils._rebuild_tensor": PickledTensor,
    "torch._utils._rebuild_tensor_v2": PickledTensor,
    "torch._utils._rebuild_parameter": PickledTensor,
    "torch._utils._rebuild_parameter_with_state": PickledTensor,
    "torch.nn.parameter.Parameter": PickledTensor,
    "torch.autograd.variable.Variable": PickledTensor,
    **{f"torch.{prefix}Storage": prefix for prefix in _DTYPE_BY_TYPE_PREFIX},
}


def parse_checkpoint(file: IO[bytes]) -> tuple[Any, StorageReader]:
    """Returns the saved object, with `PickledTensor`s, and a reader that needs `file` to be open.

    Raises:
        InputError: If the file is too large or unsupported. A corrupt one can raise any type.
    """
    header = file.read(tarfile.BLOCKSIZE)
    file.seek(0)
    if header.startswith(b"PK"):
        return _parse_zip(file)
    if header.startswith(b"ustar", _TAR_MAGIC_OFFSET):
        return _parse_tar(file)
    return _parse_pickle_sequence(file)


def check_size(byte_count: int) -> None:
    """Raises InputError if `byte_count`, the size of a file or of its contents, is too large."""
    if byte_count > _MAX_BYTES:
        raise InputError(f"It contains {byte_count:,} bytes; the limit is {_MAX_BYTES >> 30} GiB.")


def _parse_zip(file: IO[bytes]) -> tuple[Any, StorageReader]:
    """Reads one pickle. Each storage is another entry of the archive."""
    archive = zipfile.ZipFile(file)
    check_size(sum(entry.file_size for entry in archive.infolist()))
    names = archive.namelist()
    root = names[0].partition("/")[0]
    if f"{root}/constants.pkl" in names:
        raise InputError(f"It is a TorchScript archive, which contains code. {MODULE_ROUTE}")
    if f"{root}/byteorder" in names and archive.read(f"{root}/byteorder") == b"big":
        raise InputError("Its tensors are big-endian. Save it again on a little-endian machine.")
    contents = _unpickle_with_storages(io.BytesIO(archive.read(f"{root}/data.pkl")), {})
    return contents, functools.cache(lambda key: archive.read(f"{root}/data/{key}"))


def _parse_pickle_sequence(file: IO[bytes]) -> tuple[Any, StorageReader]:
    """Reads five pickles, the last of which lists the storages, and then each storage."""
    if _load_pickle(file) != _SEQUENCE_MAGIC:
        raise ValueError("torch.save did not write it")
    dtype_by_key: dict[Hashable, np.dtype] = {}
    *_, contents, storage_keys = (_unpickle_with_storages(file, dtype_by_key) for _ in range(4))
    buffers = {key: _read_buffer(file, dtype_by_key[key]) for key in storage_keys}
    return contents, buffers.__getitem__


def _parse_tar(file: IO[bytes]) -> tuple[Any, StorageReader]:
    """Reads the entries "storages", "tensors" and "pickle" without extracting them."""
    with tarfile.open(fileobj=file, mode="r:") as archive:
        check_size(sum(entry.size for entry in archive))

        def open_entry(name: str) -> IO[bytes]:
            entry_file = archive.extractfile(name)
            if entry_file is None:
                raise ValueError(f"the entry {name} is not a file")
            return entry_file

        storages, buffers = _read_tar_storages(open_entry("storages"))
        objects = storages | _read_tar_tensors(open_entry("tensors"), storages)

        def resolve_object(persistent_id: Any) -> object:
            is_module_class = isinstance(persistent_id, tuple)
            return persistent_id[0] if is_module_class else objects[int(persistent_id)]

        return _load_pickle(
            open_entry("pickle"), load_persistent=resolve_object
        ), buffers.__getitem__


def _read_tar_storages(file: IO[bytes]) -> tuple[dict[int, _Storage], dict[int, bytes]]:
    """Reads a count, each storage's pickled header and buffer, and a pickled list of views."""
    storages = {}
    buffers = {}
    for _ in range(_load_pickle(file)):
        key, _, storage_type = _load_pickle(file)
        storages[key] = _Storage(key, _get_dtype(storage_type))
        buffers[key] = _read_buffer(file, storages[key].dtype)
    for view_key, key, offset, _ in _load_pickle(file):
        storages[view_key] = storages[key]._replace(offset=offset)
    return storages, buffers


def _read_tar_tensors(file: IO[bytes], storages: dict[int, _Storage]) -> dict[int, PickledTensor]:
    """Reads a count, and each tensor's pickled header, rank, shape, strides and offset."""
    tensors = {}
    for _ in range(_load_pickle(file)):
        key, storage_key, _ = _load_pickle(file)
        (rank,) = struct.unpack("<H6x", file.read(8))
        *sizes, offset = struct.unpack(f"<{2 * rank + 1}q", file.read(8 * (2 * rank + 1)))
        tensors[key] = PickledTensor(storages.get(storage_key), offset, sizes[:rank], sizes[rank:])
    return tensors


def _read_buffer(file: IO[bytes], dtype: np.dtype) -> bytes:
    """Reads a 64-bit element count, and then the elements."""
    (element_count,) = struct.unpack("<Q", file.read(8))
    return file.read(min(element_count * dtype.itemsize, _MAX_BYTES))


def _unpickle_with_storages(file: IO[bytes], dtype_by_key: dict[Hashable, np.dtype]) -> Any:
    """Returns the next pickle in `file`, and adds the dtypes of its storages to `dtype_by_key`."""

    def resolve_storage(persistent_id: tuple) -> object:
        if persistent_id[0] == "module":
            return persistent_id[1]  # The `Placeholder` of its class.
        _, storage_type, key, _, _, *view = persistent_id
        dtype_by_key[key] = _get_dtype(storage_type)
        _, offset, _ = view[0] if any(view) else (None, 0, None)
        return _Storage(key, dtype_by_key[key], offset)

    return _load_pickle(file, load_persistent=resolve_storage)


def _load_pickle(file: IO[bytes], **options: Any) -> Any:
    return load_pickle_data(file, "latin1", substitutes=_SUBSTITUTES, **options)


def _get_dtype(storage_type: Any) -> np.dtype:
    """Returns the dtype for a value of `_SUBSTITUTES`. Any other type is a `Placeholder`."""
    if storage_type not in _DTYPE_BY_TYPE_PREFIX:
        raise InputError(
            f"It has a tensor in a {storage_type.qualified_name}. Quantised, 8-bit float and "
            "complex tensors are not supported: save the model's state dict in float32."
        )
    return np.dtype(_DTYPE_BY_TYPE_PREFIX[storage_type])
