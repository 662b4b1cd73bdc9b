import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrobust.transforms import wavelet_denoising
from tests.unit.transforms.helpers import (
    compile_denoiser,
    jit_unoptimized,
    list_parameter_sets,
    make_value_and_vjp,
)

pytestmark = pytest.mark.numerical

estimate_noise_std = jit_unoptimized(wavelet_denoising.estimate_noise_std)


def compute_joint_means(image, bandwidth, patch_size, search_radius):
    """Computes joint non-local means, in code that autodiff can differentiate."""
    radius = patch_size // 2
    height, width, channel_count = image.shape
    padded = jnp.pad(image, ((radius + search_radius,) * 2,) * 2 + ((0, 0),), "reflect")
    shape = (height + 2 * radius, width + 2 * radius, channel_count)
    corners = np.indices((2 * search_radius + 1,) * 2).reshape(2, -1)
    shifted = jax.vmap(lambda i, j: jax.lax.dynamic_slice(padded, (i, j, 0), shape))(*corners)
    squares = ((shifted - shifted[len(shifted) // 2]) ** 2).sum(3, keepdims=True)[:, 1:, 1:]
    sums = jax.lax.reduce_window(squares, 0.0, jax.lax.add, (1, 2 * radius, 2 * radius, 1))
    distances = sums / (channel_count * (bandwidth * (2 * radius + 1)) ** 2)
    weights = jnp.where(distances > 5, 0, jnp.exp(-distances))
    return (weights * shifted[:, radius:-radius, radius:-radius]).sum(0) / weights.sum(0)


@pytest.mark.parametrize("parameters", list_parameter_sets("nonlocal_means"))
def test_nonlocal_means_has_gradient_at_constant_bandwidth(parameters, photograph, cotangent):
    bandwidths = parameters["strength"] * np.asarray(estimate_noise_std(photograph))
    compute_means = functools.partial(
        compute_joint_means, patch_size=parameters["patch"], search_radius=parameters["reach"]
    )

    def denoise_image(image):
        if parameters["joint"]:
            return compute_means(image, bandwidths.mean())
        return jax.vmap(compute_means, (2, 0), 2)(image[..., None], bandwidths)[..., 0]

    expected = jit_unoptimized(make_value_and_vjp(denoise_image))(photograph, cotangent)
    actual = compile_denoiser("nonlocal_means")(photograph, cotangent, **parameters)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
