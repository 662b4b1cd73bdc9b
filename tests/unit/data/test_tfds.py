import pytest

from jaxrobust import InputError
from jaxrobust.data import load_dataset
from tests.unit.data.helpers import block_network, write_tfds


@pytest.fixture(autouse=True)
def data(small_data, tmp_path, monkeypatch):
    """The contents of the newer of two versions of `tfds:shades`."""
    block_network(monkeypatch)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    data = load_dataset(small_data)
    write_tfds(tmp_path / "shades/1.10.0", data)
    write_tfds(tmp_path / "shades/1.9.0", data[:3])
    return data


def test_load_dataset_reads_newest_version_by_name_or_path(data, tmp_path):
    for source in ("tfds:shades", "tfds:shades:1.10.0", tmp_path / "shades"):
        actual = load_dataset(source).load_into_memory()
        assert actual.compute_fingerprint() == data.compute_fingerprint()


def test_load_dataset_reads_slice_of_split():
    assert len(load_dataset("tfds:shades", "train[:25%]")) == 12


def test_load_dataset_shows_build_command_for_missing_dataset():
    with pytest.raises(InputError, match="tfds build mnist --file_format=array_record"):
        load_dataset("tfds:mnist")


def test_load_dataset_rejects_custom_feature_class(tmp_path):
    path = tmp_path / "shades/1.10.0/features.json"
    path.write_text(path.read_text().replace("tensorflow_datasets.core.", "custom.", 1))
    with pytest.raises(InputError, match=r"references custom\..*not imported"):
        load_dataset("tfds:shades")
