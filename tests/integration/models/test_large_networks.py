"""Checks of networks that are slow to trace or to compile."""

import jax
import numpy as np
import pytest

from jaxrobust import InputError, load_model
from jaxrobust.experiments.config import parse_config
from jaxrobust.experiments.loading import read_model
from jaxrobust.models import Architecture
from tests.helpers import make_small_config, write_weights
from tests.reference.random_models import make_random_model
from tests.unit.models.helpers import compute_logit_error

IMAGENET_NORMALISATION = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


@pytest.mark.parametrize(
    ("name", "class_count", "image_shape", "expected"),
    [  # The TSS authors' network and torchvision's.
        ("resnet110", 10, (32, 32, 3), 1_730_714),
        ("resnet34", 1000, (224, 224, 3), 21_797_672),
        ("resnet50", 1000, (224, 224, 3), 25_557_032),
    ],
)
def test_network_has_published_parameter_count(name, class_count, image_shape, expected):
    params = Architecture(name, class_count, image_shape).get_variable_shapes()["params"]
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == expected


def test_load_model_matches_pytorch_logits_for_resnet50(tmp_path):
    path = write_weights(tmp_path / "weights.safetensors", "resnet50")
    assert compute_logit_error(load_model(path, **IMAGENET_NORMALISATION), "resnet50") < 1e-4


def test_torchvision_normalisation_is_assumed_only_for_fine_tuning(tmp_path):
    head = {"fc.weight": np.zeros((1000, 2048)), "fc.bias": np.zeros(1000)}
    source = str(write_weights(tmp_path / "weights.safetensors", "resnet50", changes=head))
    with pytest.raises(InputError, match=r"mean='\(0.485, 0.456, 0.406\)'"):
        load_model(source)
    config = parse_config(make_small_config(""))
    model = read_model(source, config, tmp_path / "run", fine_tuning=True)
    assert model.architecture.mean == IMAGENET_NORMALISATION["mean"]


@pytest.mark.parametrize("train", [False, True])
def test_compiled_bfloat16_logits_and_gradient_are_close_to_float32(train, rng):
    model = make_random_model(Architecture("resnet7", 10, (32, 32, 3)))
    float32_model = model.prepare_for_inference("float32", fold=not train)
    bfloat16_model = model.prepare_for_inference("bfloat16", fold=not train)
    images = rng.random((8, 32, 32, 3), np.float32)

    @jax.jit
    def compute_gradient_and_logits(model, images):
        def compute_first_logit(images):
            logits = model.architecture.apply(model.variables, images, train=train)[0]
            return logits[0, 0], logits

        return jax.grad(compute_first_logit, has_aux=True)(images)

    expected_gradient, expected_logits = compute_gradient_and_logits(float32_model, images)
    gradient, logits = compute_gradient_and_logits(bfloat16_model, images)
    assert np.linalg.norm(logits - expected_logits) < 0.02 * np.linalg.norm(expected_logits)
    assert np.linalg.norm(gradient - expected_gradient) < 0.5 * np.linalg.norm(expected_gradient)
    if not train:
        tolerance = 0.02 * abs(expected_logits).max()
        np.testing.assert_allclose(bfloat16_model(images), expected_logits, atol=tolerance)
