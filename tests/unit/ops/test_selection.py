import jax
import numpy as np
import pytest

from jaxrobust.ops.selection import select_order_statistic

pytestmark = pytest.mark.numerical


def test_select_order_statistic_equals_sorting_at_clamped_ranks(rng):
    values = np.float32(np.round(rng.normal(size=(2, 70)), 1))
    values[0, :4] = np.inf, -np.inf, 1e-30, -3e38
    ranks = np.arange(-1, 71)
    actual = jax.jit(select_order_statistic)(values, ranks[:, None])
    np.testing.assert_array_equal(np.asarray(actual).T, np.sort(values)[:, ranks.clip(0, 69)])
