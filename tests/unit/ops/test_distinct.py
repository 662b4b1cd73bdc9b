import jax
import numpy as np
import pytest

from jaxrobust.ops.distinct import count_distinct_magnitudes

pytestmark = pytest.mark.numerical


def test_count_distinct_magnitudes_is_exact_around_powers_of_two(rng):
    count_magnitudes = jax.jit(count_distinct_magnitudes)
    for distinct_count in (1, 2, 3, 255, 256, 257, 511, 512, 513, 1024):
        for _ in range(10):
            values = np.float32(rng.choice(10**6, distinct_count, replace=False) / 10**6)
            actual = int(count_magnitudes(np.resize(values, 1024)))
            assert actual == 1 << (distinct_count - 1).bit_length()
