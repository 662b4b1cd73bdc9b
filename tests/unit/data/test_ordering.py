import numpy as np

from jaxrobust.data.ordering import is_ordered_by_class, select_stratified


def test_is_ordered_by_class_is_false_for_shuffled_or_interleaved_labels(rng):
    shuffled = rng.integers(10, size=5000)
    for labels in (shuffled, np.arange(100) % 10, rng.permutation(1000), np.zeros(5)):
        assert not is_ordered_by_class(labels)


def test_is_ordered_by_class_is_true_for_fully_or_partially_grouped_labels(rng):
    shuffled = rng.integers(10, size=5000)
    for labels in (
        np.arange(1000),
        np.repeat(rng.permutation(50), 2),
        np.tile(np.repeat(np.arange(500), 2), 2),
        np.append(shuffled, [10] * 20),
    ):
        assert is_ordered_by_class(labels)


def test_select_stratified_is_proportional_and_nested():
    labels = np.repeat([0, 1, 2], [600, 300, 100])
    small_subset = select_stratified(labels, 10)
    large_subset = select_stratified(labels, 100)
    assert np.bincount(labels[small_subset]).tolist() == [6, 3, 1]
    assert np.bincount(labels[large_subset]).tolist() == [60, 30, 10]
    assert np.isin(small_subset, large_subset).all()


def test_select_stratified_returns_indices_that_stored_runs_used():
    assert select_stratified(np.arange(12) // 3, 4).tolist() == [2, 4, 6, 10]
