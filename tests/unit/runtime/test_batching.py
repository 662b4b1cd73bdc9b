import jax
import numpy as np

from jaxrobust.runtime import batching


def test_power_of_two_rounding_keeps_exact_powers():
    values = [1, 3, 4, 5]
    assert [batching.round_up_to_power_of_two(value) for value in values] == [1, 4, 4, 8]
    assert [batching.round_down_to_power_of_two(value) for value in values] == [1, 2, 4, 4]


def test_stack_padded_batches_repeats_last_row():
    assert batching.stack_padded_batches(np.arange(4), 3).tolist() == [[0, 1, 2], [3, 3, 3]]


def test_map_in_batches_uses_one_batch_size_and_drops_padding():
    def add_rows(first, second):
        assert len(first) == len(second) == 2
        return first + second

    assert batching.map_in_batches(add_rows, 2, np.arange(3), np.ones(3)).tolist() == [1, 2, 3]


def test_take_rows_selects_arrays_and_keys_and_keeps_scalars():
    key_data = np.arange(6, dtype=np.uint32).reshape(3, 2)
    batch = (np.arange(3), jax.random.wrap_key_data(key_data), np.float32(7))
    rows, keys, scalar = batching.take_rows(batch, np.array([2, 0]))
    assert rows.tolist() == [2, 0]
    np.testing.assert_array_equal(jax.random.key_data(keys), key_data[[2, 0]])
    assert scalar == 7
