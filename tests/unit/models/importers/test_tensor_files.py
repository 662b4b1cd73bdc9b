import os
import pickle
import shutil
import tarfile
import zipfile

import numpy as np
import pytest

from jaxrobust import InputError
from jaxrobust.models.importers.tensor_files import read_state_dicts, read_tensors
from tests.helpers import PYTORCH_FIXTURES
from tests.unit.models.checkpoint_files import write_checkpoint

CHECKPOINT_NAMES = ["zip.pth", "legacy.pth.tar"]
WEIGHTS = {"fc.weight": np.ones((2, 2))}
OPTIMIZER = {"state": {0: {"exp_avg": np.ones((2, 2))}}, "param_groups": [{"lr": 0.1}]}


@pytest.mark.parametrize("name", CHECKPOINT_NAMES)
def test_read_tensors_restores_dtypes_views_and_scalars(name):
    tensors = read_tensors(PYTORCH_FIXTURES / name)
    expected = np.arange(24).reshape(2, 3, 4)
    for tensor_name in ("whole", "half", "brain"):
        np.testing.assert_array_equal(tensors[tensor_name].astype(float), expected)
    np.testing.assert_array_equal(tensors["view"], expected.transpose(2, 0, 1)[1:])
    assert tensors["count"] == 7


@pytest.mark.parametrize("name", CHECKPOINT_NAMES)
def test_read_tensors_rejects_truncated_file(name, tmp_path):
    (tmp_path / name).write_bytes((PYTORCH_FIXTURES / name).read_bytes()[:-20])
    with pytest.raises(InputError, match="is corrupt"):
        read_tensors(tmp_path / name)


def test_read_tensors_rejects_pickled_module():
    with pytest.raises(InputError, match=r"no state dict but a pickled torch\.nn.*Linear"):
        read_tensors(PYTORCH_FIXTURES / "module.pt")


def test_read_tensors_does_not_call_function_referenced_by_pickle(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    pickles = (0x1950A86A20F9469CFC6C, 0, 0, {"weight": DirectoryCreator()}, [])
    (tmp_path / "checkpoint.pt").write_bytes(b"".join(map(pickle.dumps, pickles)))
    with pytest.raises(InputError, match="contains no state dict"):
        read_tensors(tmp_path / "checkpoint.pt")
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("name", ["tar.pth", "early.pth"])
def test_read_tensors_restores_parameters_and_storage_views_of_early_formats(name):
    tensors = read_tensors(PYTORCH_FIXTURES / name)
    np.testing.assert_array_equal(tensors["whole"], np.arange(24).reshape(2, 3, 4))
    np.testing.assert_array_equal(tensors["view"], [[11, 14], [12, 15], [13, 16]])


def test_read_tensors_does_not_extract_tar_entry(tmp_path):
    path = shutil.copy(PYTORCH_FIXTURES / "tar.pth", tmp_path)
    with tarfile.open(path, "a") as archive:
        archive.addfile(tarfile.TarInfo(str(tmp_path / "extracted")))
    assert list(read_tensors(tmp_path / "tar.pth")) == ["whole", "view"]
    assert os.listdir(tmp_path) == ["tar.pth"]


@pytest.mark.parametrize(
    ("name", "byte_count"), [("tar.pth", 2000), ("early.pth", -60), ("early.pth", -96)]
)
def test_read_tensors_rejects_truncated_file_of_early_format(name, byte_count, tmp_path):
    (tmp_path / name).write_bytes((PYTORCH_FIXTURES / name).read_bytes()[:byte_count])
    with pytest.raises(InputError, match="is corrupt"):
        read_tensors(tmp_path / name)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
    ],
)
def test_read_tensors_identifies_text_file(contents, message, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(contents)
    with pytest.raises(InputError, match=message):
        read_tensors(tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    ("entry_name", "message"), [("constants.pkl", "TorchScript"), ("byteorder", "big-endian")]
)
def test_read_tensors_identifies_unsupported_archive(entry_name, message, tmp_path):
    path = write_checkpoint(tmp_path / "checkpoint.pt", {"weight": np.ones(1)})
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(f"archive/{entry_name}", "big")
    with pytest.raises(InputError, match=message):
        read_tensors(path)


def test_read_tensors_names_unsupported_storage_type(tmp_path):
    contents = (PYTORCH_FIXTURES / "early.pth").read_bytes()
    (tmp_path / "checkpoint.pt").write_bytes(contents.replace(b"FloatStorage", b"QInt8Storage"))
    with pytest.raises(InputError, match=r"torch\.QInt8Storage"):
        read_tensors(tmp_path / "checkpoint.pt")


@pytest.mark.parametrize(
    ("contents", "expected_keys"),
    [
        (WEIGHTS | {"epoch": 3}, [""]),
        ({"classifier": WEIGHTS, "optimizer": OPTIMIZER}, ["classifier"]),
        ([WEIGHTS, OPTIMIZER, 3], ["0"]),
        ({"best": {"nets": (WEIGHTS, WEIGHTS)}}, ["best/nets/0", "best/nets/1"]),
        ({"net": WEIGHTS, "loss": {"weight": np.ones(2)}, "avg": [np.ones(())]}, ["net"]),
        ({"net": WEIGHTS, "ema": {"shadow": [np.ones((2, 2))]}}, ["net", "ema/shadow"]),
    ],
)
def test_read_state_dicts_finds_only_weights(contents, expected_keys, tmp_path):
    path = write_checkpoint(tmp_path / "checkpoint.pt", contents)
    assert list(read_state_dicts(path)) == expected_keys


def test_read_state_dicts_terminates_for_cyclic_list(tmp_path):
    contents = []
    contents += [contents] * 1000
    with pytest.raises(InputError, match="no state dict"):
        read_state_dicts(write_checkpoint(tmp_path / "checkpoint.pt", contents))


def test_read_state_dicts_rejects_too_many_state_dicts(tmp_path):
    with pytest.raises(InputError, match="more than 1,000 state dicts"):
        read_state_dicts(write_checkpoint(tmp_path / "checkpoint.pt", [WEIGHTS] * 1001))
