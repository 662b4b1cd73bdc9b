import numpy as np
import pytest

from jaxrobust import InputError, load_model
from tests.unit.models.checkpoint_files import make_state_dict, write_checkpoint
from tests.unit.models.helpers import CIFAR_NORMALISATION, compute_logit_error


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.pt"


def rename_layers(tensors, head_name, shortcut_name):
    return {
        name.replace("fc", head_name).replace("downsample", shortcut_name): tensor
        for name, tensor in tensors.items()
    }


@pytest.mark.parametrize("name", ["resnet20", "resnet20_zero_pad", "resnet18_cifar"])
def test_load_model_matches_pytorch_logits_for_identifying_names(name, path):
    write_checkpoint(path, rename_layers(make_state_dict(name), "linear", "shortcut"))
    model = load_model(path, **CIFAR_NORMALISATION)
    assert model.architecture.name == name
    assert compute_logit_error(model, name) < 1e-4


@pytest.mark.parametrize("name", ["resnet20_zero_pad", "resnet18_cifar_max_pool"])
def test_load_model_requires_network_for_ambiguous_names(name, path):
    write_checkpoint(path, make_state_dict(name))
    with pytest.raises(InputError, match=rf"do not show.*load_model\(module.*network='{name}'"):
        load_model(path, network="resnet18", **CIFAR_NORMALISATION)
    assert compute_logit_error(load_model(path, network=name, **CIFAR_NORMALISATION), name) < 1e-4


def test_load_model_rejects_resnet_with_only_some_projections(path):
    tensors = rename_layers(make_state_dict("resnet20"), "linear", "downsample")
    tensors = {name: value for name, value in tensors.items() if "3.0.downsample" not in name}
    with pytest.raises(InputError, match=r"missing: layer3\.0\.downsample"):
        load_model(write_checkpoint(path, tensors), **CIFAR_NORMALISATION)


@pytest.mark.parametrize("name", ["0.weight", "features.11.weight", "blocks.11.gamma"])
def test_load_model_gives_module_route_for_unknown_network(name, path):
    with pytest.raises(InputError, match=rf"neither a ResNet.*{name}.*load_model\(module"):
        load_model(write_checkpoint(path, {name: np.ones((4, 4))}))
