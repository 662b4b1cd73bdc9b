import numpy as np
import pytest

from jaxrobust.transforms.constants import WAVELETS
from tests.unit.transforms.helpers import compile_denoiser

pytestmark = [pytest.mark.numerical, pytest.mark.parametrize("wavelet", range(3), ids=WAVELETS)]


def compute_value_and_vjp(image, cotangent, wavelet, soft):
    parameters = {"wavelet": wavelet, "soft": soft, "ycbcr": False, "spin": True}
    return compile_denoiser("wavelet")(image, cotangent, **parameters)


def test_hard_thresholding_is_linear_at_constant_thresholds(wavelet, photograph, cotangent):
    result, gradient = compute_value_and_vjp(photograph, cotangent, wavelet, soft=False)
    assert np.vdot(gradient, photograph) == pytest.approx(np.vdot(cotangent, result), abs=1e-4)
    assert abs(np.vdot(cotangent, np.asarray(result) - photograph)) > 1e-2


def test_soft_thresholding_has_gradient_of_hard_thresholding(wavelet, photograph, cotangent):
    _, expected = compute_value_and_vjp(photograph, cotangent, wavelet, soft=False)
    _, actual = compute_value_and_vjp(photograph, cotangent, wavelet, soft=True)
    np.testing.assert_array_equal(actual, expected)
