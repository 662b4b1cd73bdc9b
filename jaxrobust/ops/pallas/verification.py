"""Compares each kernel with its reference implementation before its first use on a GPU."""

import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.runtime.backend import get_profile, use_profile

_MIN_COMPUTE_CAPABILITY = 9.0  # Hopper introduced thread block clusters.
_MAX_GRADIENT_ERROR = 1e-3  # Relative, in the Euclidean norm.

_thread_state = threading.local()


@dataclasses.dataclass(frozen=True)
class KernelCheck:
    """Decides whether a kernel may replace its reference implementation.

    A kernel is compiled for its shapes and static bounds, so it is checked for each set of those.

    Attributes:
        name: The kernel's name in the warning that a failed comparison gives.
        probe: A function `(image, *bounds)` that uses the kernel. Its value and its gradient must
            be the same with the kernel as under the CPU's profile.
        tolerance: The largest difference in any element of the value.
    """

    name: str
    probe: Callable[..., jax.Array]
    tolerance: float = 0.0

    def is_enabled(self, shape: tuple[int, ...], *bounds: int) -> bool:
        """Returns whether to use the kernel. On a GPU, the first call runs the comparison."""
        if not get_profile().uses_pallas_kernels:
            return False
        if hasattr(_thread_state, "check"):  # A probe uses only the kernel that it is for.
            return _thread_state.check is self
        return not _is_on_gpu() or (_supports_kernels() and matches_reference(self, shape, *bounds))


@functools.cache
def matches_reference(check: KernelCheck, shape: tuple[int, ...], *bounds: int) -> bool:
    """Returns whether the probe of an image of `shape` gives the reference's results, or warns."""

    def compute_value_and_gradient(image: jax.Array) -> tuple[jax.Array, jax.Array]:
        value, pull_back = jax.vjp(lambda x: check.probe(x, *bounds), image)
        cotangent = jnp.sin(jnp.arange(value.size, dtype=jnp.float32)).reshape(value.shape)
        return value, pull_back(cotangent)[0]

    def run_probe(profile_name: str) -> tuple[np.ndarray, np.ndarray]:
        _thread_state.check = check
        with use_profile(profile_name):
            return jax.device_get(jax.jit(compute_value_and_gradient)(_make_probe_image(shape)))

    with ThreadPoolExecutor(2) as pool:  # New threads are outside the caller's trace.
        expected, actual = (pool.submit(run_probe, name) for name in ("cpu", "gpu"))
    if (error := actual.exception()) is not None:
        cause = f"raised {type(error).__name__}: {error}"
    else:
        value_error, gradient_error = (actual.result()[i] - expected.result()[i] for i in (0, 1))
        max_gradient_error = _MAX_GRADIENT_ERROR * np.linalg.norm(expected.result()[1])
        is_value_close = abs(value_error).max() <= check.tolerance
        if is_value_close and np.linalg.norm(gradient_error) <= max_gradient_error:
            return True
        cause = "differs from its reference implementation"
    warnings.warn(
        f"On {jax.local_devices()[0].device_kind}, the {check.name} kernel for shape {shape} "
        f"{cause}. The slower reference implementation runs instead.",
        stacklevel=3,
    )
    return False


def _make_probe_image(shape: tuple[int, ...]) -> np.ndarray:
    """Returns smooth waves with noise, so that filters neither erase nor keep the image."""
    phase = np.tensordot([0.11, 0.07, 1.0][: len(shape)], np.indices(shape), 1)
    noise = np.random.default_rng(0).uniform(-0.08, 0.08, shape)
    return (0.5 + 0.3 * np.sin(phase) + noise).astype(np.float32)


def _is_on_gpu() -> bool:
    return jax.local_devices()[0].platform == "gpu"


def _supports_kernels() -> bool:
    device = jax.local_devices()[0]
    is_cuda = "cuda" in device.client.platform_version.lower()
    return is_cuda and float(device.compute_capability) >= _MIN_COMPUTE_CAPABILITY
