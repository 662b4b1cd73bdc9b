"""Writes checkpoints in the zip format of `torch.save`, without PyTorch."""

import io
import pickle
import sys
import types
import zipfile
from unittest import mock

import numpy as np

from tests.helpers import PYTORCH_GENERATOR, PYTORCH_NETWORKS

_FLOAT_STORAGE = type("FloatStorage", (), {"__module__": "torch"})
_REBUILD_TENSOR = type("_rebuild_tensor_v2", (), {"__module__": "torch._utils"})
_TORCH_MODULES = {
    "torch": types.SimpleNamespace(FloatStorage=_FLOAT_STORAGE),
    "torch._utils": types.SimpleNamespace(_rebuild_tensor_v2=_REBUILD_TENSOR),
}


def make_state_dict(network_name, prefix="", scale=1):
    """Returns the weights of the fixture's PyTorch logits, multiplied by `scale`."""
    tensors = PYTORCH_GENERATOR["draw"](PYTORCH_NETWORKS[network_name]["shapes"])
    return {prefix + name: np.asarray(tensor * scale) for name, tensor in tensors.items()}


def write_checkpoint(path, contents):
    """Writes `contents`, whose NumPy arrays become float32 tensors, and returns `path`."""
    storages = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if not isinstance(value, bytearray):
                return None
            storages.append(value)
            return "storage", _FLOAT_STORAGE, str(len(storages) - 1), "cpu", len(value) // 4

        def reducer_override(self, value):
            if not isinstance(value, np.ndarray):
                return NotImplemented
            array = np.array(value, "<f4", order="C")
            strides = tuple(stride // 4 for stride in array.strides)
            return _REBUILD_TENSOR, (bytearray(array.tobytes()), 0, array.shape, strides, False, {})

    pickled = io.BytesIO()
    with mock.patch.dict(sys.modules, _TORCH_MODULES):
        Pickler(pickled, 2).dump(contents)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickled.getvalue())
        for key, storage in enumerate(storages):
            archive.writestr(f"archive/data/{key}", storage)
    return path
