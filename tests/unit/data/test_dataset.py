import numpy as np
import pytest

from jaxrobust.data import Dataset, load_dataset
from jaxrobust.data.dataset import LazyArray
from tests.helpers import write_image_directory


def test_lazy_array_reads_only_selected_rows():
    read_indices = []

    def read_row(index):
        read_indices.append(index)
        return 10 * index

    subset = LazyArray(read_row, np.arange(9), (), np.dtype(int))[1::4]
    assert not read_indices
    assert np.asarray(subset).tolist() == [10, 50]
    assert sorted(read_indices) == [1, 5]


def test_remap_labels_maps_lazy_labels():
    labels = LazyArray(lambda index: index % 2, np.arange(3), (), np.dtype(int))
    data = Dataset(np.zeros((3, 2, 2, 1)), labels, np.arange(3))
    assert data.remap_labels(np.array([7, 4])).load_into_memory().labels.tolist() == [7, 4, 7]


def test_fingerprint_equals_stored_value_for_bundled_digits():
    assert load_dataset("digits:test").compute_fingerprint() == "8f0b6cfbe157b02d"


@pytest.mark.parametrize("strict", [False, True])
def test_fingerprint_changes_with_repaired_file_only_if_strict(strict, tmp_path):
    write_image_directory(tmp_path, np.zeros((101, 2, 2, 3), "u1"), [0] * 101)
    path = tmp_path / "0/001.png"  # Of 101 images, only every second is hashed.
    contents = path.read_bytes()
    path.write_bytes(contents[:-20])
    truncated_fingerprint = load_dataset(tmp_path).compute_fingerprint(strict)
    path.write_bytes(contents)
    assert (load_dataset(tmp_path).compute_fingerprint(strict) != truncated_fingerprint) == strict
