"""The inputs and variables of surrogate networks, on which their checkpoints depend."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust import Transform
from jaxrobust.defenses.surrogate import SurrogateArchitecture, sample_parameter_vectors
from tests.unit.defenses.helpers import IMAGE_SHAPE, SQUARE, make_linear_surrogate


def test_parameter_vectors_follow_sorted_names_and_omit_keys_and_pixel_arrays():
    def sample_parameters(key, image_shape):
        return {"z": 4.0, "key": key, "pixels": jnp.zeros(image_shape), "a": jnp.array([2, 3])}

    transform = Transform("mock", jnp.square, sample_parameters)
    vectors = jax.jit(lambda: sample_parameter_vectors(transform, IMAGE_SHAPE))()
    np.testing.assert_array_equal(vectors, np.tile([1, 2, 3, 4], (256, 1)))


def test_init_returns_variable_names_of_stored_checkpoints(key):
    architecture = SurrogateArchitecture(IMAGE_SHAPE, True, (2,), residual=False)
    variables = jax.eval_shape(architecture.init, key, np.ones((3, 2), np.float32))
    assert set(variables) == {"params", "batch_stats", "low", "span"}
    assert set(variables["params"]) == {"Conv_0", "BatchNorm_0", "Conv_1", "BatchNorm_1"}


def test_surrogate_keeps_gradient_where_output_is_clipped():
    surrogate = make_linear_surrogate(SQUARE, 2)
    compute_mean = jax.value_and_grad(lambda image: surrogate(image, {"gain": 1.0}).mean())
    mean, gradient = jax.jit(compute_mean)(np.full(IMAGE_SHAPE, 0.8, np.float32))
    np.testing.assert_allclose(mean, 1, 1e-6)
    np.testing.assert_allclose(gradient.sum(), 2, 1e-5)
