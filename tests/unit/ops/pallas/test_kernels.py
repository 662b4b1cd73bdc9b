"""The Pallas kernels against independent oracles: compiled on a GPU, and emulated elsewhere."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from jaxrobust.ops.pallas import disk_sum, distinct, seams, selection

pytestmark = pytest.mark.numerical


def mark_slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.mark.parametrize("key_count", [77, *mark_slow(1, 9001)])
def test_select_keys_equals_sorting(key_count, rng):
    keys = rng.integers(0, 2**32, (3, key_count), dtype=np.uint32)
    keys[1] &= 0x80000103  # Many ties.
    keys[2] |= 0xFFFFFF00
    ranks = np.int32([0, key_count // 3, key_count - 1])
    actual = jax.jit(jax.vmap(selection.select_keys, (0, None)))(keys, ranks)
    np.testing.assert_array_equal(actual, np.sort(keys)[:, ranks])


@pytest.mark.parametrize("size", [300, 17_000])
def test_count_distinct_is_exact_around_power_of_two(size, rng):
    power = 1 << size.bit_length() - 1
    counts = [1, 2, 3, power - 1, power, power + 1, size]
    words = [np.resize(rng.choice(2**32, count, replace=False), size) for count in counts]
    actual = jax.jit(jax.vmap(distinct.count_distinct_rounded_up))(np.uint32(words))
    np.testing.assert_array_equal(actual, 2 ** np.ceil(np.log2(counts)))


@pytest.mark.parametrize("shape", [(3, 5), (21, 70)], ids=str)
def test_sum_over_disk_equals_convolution(shape, rng):
    plane, gains = rng.integers(0, 256, (2, *shape), dtype=np.int32)

    @jax.jit
    def sum_products(radius):
        return disk_sum.sum_over_disk(jnp.multiply, radius, [np.pad(plane, 5)], [gains], 5)

    for radius in (0, 1, 4, 5):
        disk = ((np.indices((11, 11)) - 5) ** 2).sum(0) <= radius**2
        expected = gains * ndimage.correlate(plane, disk.astype(int), mode="constant")
        np.testing.assert_array_equal(sum_products(np.int32(radius)), expected)


def remove_seam(energy, source):
    """Returns `energy` and `source` without one seam, by dynamic programming in NumPy."""
    costs = energy.copy()
    for row in range(1, len(costs)):
        costs[row] += ndimage.minimum_filter1d(costs[row - 1], 3)
    column = costs[-1].argmin()
    results = [], []
    for row in reversed(range(len(costs))):
        column += costs[row, column - 1 : column + 2].argmin() - 1
        for result, values in zip(results, (energy[row], source[row]), strict=True):
            result.insert(0, np.append(np.delete(values, column), values[-1]))
    return map(np.array, results)


@pytest.mark.parametrize("shape", [(35, 128), *mark_slow((1, 5), (16, 131))], ids=str)
def test_remove_seams_equals_dynamic_programming_with_ties(shape, rng):
    energy = rng.integers(0, 3, shape).astype(np.float32)
    energy[:, [0, -1]] = np.inf
    expected = np.arange(energy.size, dtype=np.int32).reshape(shape)
    remove_seams = jax.jit(functools.partial(seams.remove_seams, energy, expected))
    np.testing.assert_array_equal(remove_seams(np.int32(0)), expected)
    for seam_count in range(1, 4):
        energy, expected = remove_seam(energy, expected)
        np.testing.assert_array_equal(remove_seams(np.int32(seam_count)), expected)
