import pytest

from jaxrobust import InputError, load_model
from jaxrobust.data import Preprocessing
from tests.unit.models.helpers import CIFAR_NORMALISATION, PRETRAINED_CFG, write_timm_model


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_args": {"act_layer": "silu"}}, "act_layer='silu'"),
        ({"model_args": {"output_stride": 8, "new_option": 1}}, "output_stride=8, new_option=1"),
        ({"global_pool": "max"}, "global_pool='max'"),
        ({"pretrained_cfg": PRETRAINED_CFG | {"crop_mode": "squash"}}, "crop_mode='squash'"),
        ({"pretrained_cfg": PRETRAINED_CFG | {"interpolation": "area"}}, "interpolation must be"),
        ({"architecture": "resnetblur20"}, "resnetblur20"),
        ({"architecture": "resnet32"}, "describes a resnet32"),
        ({"label_names": ["cat", "dog"]}, "2 label_names for 10 classes"),
        ({"model_args": [1]}, "is corrupt"),
    ],
)
def test_load_model_rejects_config_of_another_network(tmp_path, fields, message):
    path = write_timm_model(tmp_path, "best.safetensors", **fields)
    with pytest.raises(InputError, match=message):
        load_model(path, **CIFAR_NORMALISATION)


@pytest.mark.parametrize(
    "fields",
    [
        {"label_names": list("jihgfedcba"), "model_args": {"drop_rate": 0.1, "act_layer": "relu"}},
        {"label_names": {str(9 - index): name for index, name in enumerate("abcdefghij")}},
    ],
)
def test_load_model_reads_class_names_normalisation_and_preprocessing(tmp_path, fields):
    model = load_model(write_timm_model(tmp_path, "best.safetensors", global_pool="avg", **fields))
    assert model.architecture.class_names == tuple("jihgfedcba")
    assert model.architecture.std == (0.25,) * 3
    assert model.preprocessing == Preprocessing(1.0, "bicubic")
