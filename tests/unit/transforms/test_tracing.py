"""The types that the transforms give under x64 and `shard_map`. Nothing here is compiled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.unit.transforms.helpers import (
    CASES,
    FILTERS,
    PYTHON_CASES,
    get_parameter_batch,
    list_parameter_sets,
)

IMAGE = jax.ShapeDtypeStruct((13, 19, 3), jnp.float32)


@pytest.mark.parametrize("name", [*FILTERS, *PYTHON_CASES])
def test_transform_and_gradient_are_float32_under_x64(name):
    if name in PYTHON_CASES:
        function, parameters = PYTHON_CASES[name]
    else:
        function = FILTERS[name][0]
        parameters = list_parameter_sets(name)[1]
    value_and_gradient = jax.value_and_grad(lambda image: function(image, **parameters).sum())
    with jax.enable_x64():
        value, gradient = jax.eval_shape(value_and_gradient, IMAGE)
    assert value.dtype == gradient.dtype == jnp.float32


@pytest.mark.parametrize("name", CASES)
def test_gradient_passes_shard_map_check_with_replicated_image_and_sharded_parameters(name):
    def compute_loss(parameters, image):
        results = jax.vmap(lambda row: CASES[name][0](image, **row))(parameters)
        return jax.lax.psum(results.sum(), "samples")

    def compute_gradient(image, parameters):
        return jax.grad(functools.partial(compute_loss, parameters))(image)

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "samples")
    in_specs = jax.P(), jax.P("samples")
    sharded = jax.shard_map(compute_gradient, mesh=mesh, in_specs=in_specs, out_specs=jax.P())
    parameters = {key: values[:2] for key, values in get_parameter_batch(name).items()}
    assert jax.eval_shape(sharded, IMAGE, parameters).shape == IMAGE.shape
