"""The rewritten convolutions equal the unmodified ones."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrobust.runtime.cpu_convolutions import with_fast_convolutions

pytestmark = pytest.mark.numerical


def test_rewrite_transposes_convolutions_in_loops_and_keeps_gradient(rng):
    images = rng.random((2, 4, 7, 5), np.float32)
    kernel = rng.random((6, 2, 3, 2), np.float32)

    def iterate_gradient(images):
        @jax.jit
        def convolve_images(x):  # In PyTorch's layout, with a stride and two groups.
            return jax.lax.conv_general_dilated(x, kernel, (2, 1), "SAME", feature_group_count=2)

        gradient = jax.grad(lambda x: jnp.sin(convolve_images(x)).sum())
        return jax.lax.fori_loop(0, 2, lambda _, x: 0.1 * gradient(x), images)

    rewritten = jax.jit(with_fast_convolutions(iterate_gradient)).lower(images).compile()
    np.testing.assert_allclose(rewritten(images), iterate_gradient(images), atol=1e-5)
    assert set(re.findall(r"dim_labels=([\w>-]+)", rewritten.as_text())) == {"b01f_01io->b01f"}


@pytest.mark.parametrize("padding", ["SAME", "VALID", ((2, 0), (-1, 3))], ids=str)
@pytest.mark.parametrize(("channels", "packing_factor"), [(3, 4), (16, 2)])
def test_rewrite_packs_narrow_convolutions_and_keeps_values(channels, packing_factor, padding, rng):
    width = 10 if padding == "VALID" else 8
    images = np.float32(rng.normal(size=(2, 2, 5, width)))
    kernel = np.float32(rng.normal(size=(channels, 2, 2, 3)))

    def compute_output_and_gradients(images, kernel):
        output, pullback = jax.vjp(
            lambda *inputs: jax.lax.conv_general_dilated(*inputs, (1, 1), padding), images, kernel
        )
        return output, *pullback(jnp.sin(output))

    rewritten = jax.jit(with_fast_convolutions(compute_output_and_gradients))
    assert f"window_strides=(1, {packing_factor})" in str(rewritten.trace(images, kernel).jaxpr)
    expected_values = jax.jit(compute_output_and_gradients)(images, kernel)
    for actual, expected in zip(rewritten(images, kernel), expected_values, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
