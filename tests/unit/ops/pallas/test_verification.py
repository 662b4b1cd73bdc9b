import jax
import numpy as np
import pytest

from jaxrobust.ops.gradients import straight_through
from jaxrobust.ops.pallas import verification
from jaxrobust.ops.pallas.launch import ArraySpec, launch_kernel
from jaxrobust.runtime.backend import use_profile

pytestmark = pytest.mark.numerical


def make_checked_doubling(factor):
    """Returns a function whose reference doubles an image, and whose kernel multiplies it."""

    def multiply_values(group, values, results):
        if factor is None:
            raise RuntimeError("no such instruction")

        def multiply_value(index, in_range, _):
            group.store(results, index, factor * group.load(values, index), in_range)

        group.for_each(values.size, multiply_value)

    def double_image(image):
        if not check.is_enabled(image.shape):
            return 2 * image
        outputs = [ArraySpec(image.shape, image.dtype)]
        (result,) = launch_kernel(multiply_values, [image], outputs, name="double", block_size=128)
        return straight_through(result, 2 * image)

    check = verification.KernelCheck("doubling", double_image)
    return double_image


@pytest.fixture(autouse=True)
def mock_supported_gpu(monkeypatch):
    monkeypatch.setattr(verification, "_is_on_gpu", lambda: True)
    monkeypatch.setattr(verification, "_supports_kernels", lambda: True)
    with use_profile("gpu"):
        yield


@pytest.mark.parametrize(
    ("factor", "message"), [(2.00001, "differs from"), (np.nan, "differs from"), (None, "no such")]
)
def test_reference_runs_if_kernel_fails_its_first_use_check(factor, message):
    with pytest.warns(UserWarning, match=f"doubling kernel .*{message}"):
        assert jax.jit(make_checked_doubling(factor))(np.float32([3])) == 6


def test_kernel_runs_if_it_passes_its_first_use_check():
    assert "jaxrobust_launch" in str(jax.make_jaxpr(make_checked_doubling(2))(np.float32([3])))


def test_reference_runs_on_gpu_without_clusters(monkeypatch):
    monkeypatch.setattr(verification, "_supports_kernels", lambda: False)
    assert "jaxrobust_launch" not in str(jax.make_jaxpr(make_checked_doubling(2))(np.float32([3])))
