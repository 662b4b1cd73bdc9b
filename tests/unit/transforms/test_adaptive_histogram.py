import numpy as np
import pytest

from jaxrobust import transforms
from tests.unit.transforms.helpers import compute_vjp

pytestmark = pytest.mark.numerical


def test_clahe_has_smoothed_derivative_of_its_table(rng):
    # With one tile and no clip limit, the table is the cumulative histogram.
    bins = np.append(rng.binomial(252, 0.4, 254), [0, 252])
    levels = np.minimum(65 * bins + 2 * (bins > 0) + (bins == 252), 16383)
    image = (0.25 + 0.5 * levels / 16383).reshape(16, 16, 1)
    actual = compute_vjp(lambda x: transforms.clahe(x, 16, 16, 0, True), image, np.ones_like(image))
    fraction_in_window = (abs(bins - bins[:, None]) <= 8).sum(1) / 255
    expected = fraction_in_window / (17 * 0.5 * 65 / 16383)
    np.testing.assert_allclose(np.asarray(actual).ravel()[:-2], expected[:-2], rtol=2e-3)
