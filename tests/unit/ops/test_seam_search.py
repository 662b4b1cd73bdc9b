import re

import jax
import numpy as np
import pytest

from jaxrobust.ops.seam_search import find_seam_by_doubling, find_seam_by_rows
from tests.unit.transforms.helpers import jit_unoptimized


@pytest.mark.numerical
@pytest.mark.parametrize(
    "shape", [(1, 3), (2, 1), (11, 7), pytest.param((53, 40), marks=pytest.mark.slow)], ids=str
)
def test_find_seam_by_doubling_equals_search_by_rows_with_ties(shape, rng):
    interior = rng.integers(0, 3, (20, *shape)).astype("f4")
    energy = np.pad(interior, ((0, 0), (0, 0), (1, 1)), constant_values=np.inf)
    expected = jit_unoptimized(jax.vmap(find_seam_by_rows))(energy)
    actual = jit_unoptimized(jax.vmap(find_seam_by_doubling))(energy)
    np.testing.assert_array_equal(actual, expected)


def test_find_seam_by_doubling_has_no_loop():
    program = jax.make_jaxpr(find_seam_by_doubling)(np.zeros((224, 224), "f4"))
    assert not re.search(r"\b(scan|while)\[", str(program))
