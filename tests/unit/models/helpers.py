"""Weights and reference logits for the unit and integration tests of `jaxrobust.models`.

tests/fixtures/pytorch/make.py recorded the logits with PyTorch.
"""

import json

import numpy as np

from tests.helpers import PYTORCH_GENERATOR, PYTORCH_NETWORKS, write_weights

CIFAR_NORMALISATION = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2023, 0.1994, 0.2010)}
PRETRAINED_CFG = {"mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 1.0, "interpolation": "bicubic"}


def compute_logit_error(model, network_name):
    """Returns the maximum absolute difference from PyTorch's logits for `write_weights`."""
    reference = PYTORCH_NETWORKS[network_name]
    channel_count = model.architecture.image_shape[-1]
    images = PYTORCH_GENERATOR["images"](channel_count, reference["side"])
    return abs(np.asarray(model(images)) - np.array(reference["logits"])).max()


def write_timm_model(directory, file_name="model.safetensors", **fields):
    """Writes a ResNet-20 and a config.json with `fields`, and returns the weights' path."""
    directory.mkdir(exist_ok=True)
    document = {"architecture": "resnet20", "pretrained_cfg": PRETRAINED_CFG} | fields
    (directory / "config.json").write_text(json.dumps(document))
    return write_weights(directory / file_name, "resnet20")
