import numpy as np
import pytest

from jaxrobust import transforms
from tests.unit.transforms.helpers import compute_vjp

pytestmark = pytest.mark.numerical


def test_reduce_precision_has_identity_gradient(photograph, cotangent):
    actual = compute_vjp(lambda x: transforms.reduce_precision(x, 9), photograph, cotangent)
    np.testing.assert_allclose(actual, cotangent, rtol=1e-5)
