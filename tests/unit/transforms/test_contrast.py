import numpy as np
import pytest

from jaxrobust import transforms
from tests.unit.transforms.helpers import compute_vjp

pytestmark = pytest.mark.numerical


def test_equalise_histogram_has_derivative_of_its_table():
    # The bins hold 4, 2 and 2 of 8 values, so the table rises by 1/4 for each third of the range.
    image = np.float32([0, 0.1, 0.2, 0.3, 0.4, 0.6, 0.9, 1]).reshape(2, 4, 1)
    actual = compute_vjp(lambda x: transforms.equalise_histogram(x, 3), image, np.ones_like(image))
    expected = [0, 0.75, 0.75, 0.75, 0.75, 0]
    np.testing.assert_allclose(np.asarray(actual).ravel()[1:-1], expected, atol=1e-6)


def test_stretch_contrast_divides_gradient_among_tied_percentiles():
    # The middle pixel becomes (x - low) / (high - low), with x = 0.4, low = 0.2 and high = 0.6.
    image = np.float32([0.2, 0.2, 0.4, 0.6, 0.6]).reshape(1, 5, 1)
    is_middle = image == image[0, 2]
    actual = compute_vjp(lambda x: transforms.stretch_contrast(x, 10, 100, True), image, is_middle)
    np.testing.assert_allclose(actual.ravel(), [-0.625, -0.625, 2.5, -0.625, -0.625], rtol=1e-5)
