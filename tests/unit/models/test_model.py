import dataclasses

import flax.linen as nn
import jax
import numpy as np
import pytest

from jaxrobust import InputError
from jaxrobust.models import Architecture, Model
from jaxrobust.models.networks import NETWORKS, NetworkSpec
from tests.reference.random_models import make_random_model


class TwoLayerNetwork(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x, *, train):
        hidden = nn.Dense(4)(x.mean((1, 2)))
        return nn.Dense(self.classes)(hidden)


@pytest.fixture(scope="module")
def unnormalised_model():
    return make_random_model(Architecture("mnist", 3, (8, 8, 3), mean=0, std=1))


def test_model_normalises_images_in_first_layer(unnormalised_model, rng):
    mean = (0.4, 0.5, 0.6)
    std = (0.2, 0.3, 0.1)
    model = Model(Architecture("mnist", 3, (8, 8, 3), mean, std), unnormalised_model.variables)
    images = np.float32(rng.random((2, 8, 8, 3)))
    np.testing.assert_allclose(model(images), unnormalised_model((images - mean) / std), atol=1e-5)


def test_model_raises_input_error_for_wrong_image_size(unnormalised_model):
    with pytest.raises(InputError, match=r"trained on NHWC images of shape \(8, 8, 3\)"):
        unnormalised_model(np.zeros((1, 16, 16, 3)))


def test_architecture_rejects_image_below_declared_minimum_size():
    with pytest.raises(InputError, match="at least 4 px"):
        Architecture("mnist", 3, (8, 3, 1))


def test_architecture_looks_up_spec_again_when_name_is_replaced():
    architecture = dataclasses.replace(Architecture("mnist", 3, (8, 8, 1)), name="resnet7")
    assert architecture.spec is NETWORKS["resnet7"]


def test_prepare_for_inference_keeps_undeclared_head_in_float32():
    architecture = Architecture("imported", 3, (8, 8, 1), spec=NetworkSpec(TwoLayerNetwork))
    params = make_random_model(architecture).prepare_for_inference("bfloat16").variables["params"]
    dtypes = jax.tree.map(lambda array: array.dtype.name, params)
    assert dtypes["Dense_0"] == {"kernel": "bfloat16", "bias": "bfloat16"}
    assert dtypes["Dense_1"] == {"kernel": "float32", "bias": "float32"}
