import pytest

from jaxrobust import InputError, load_model
from tests.unit.models.helpers import CIFAR_NORMALISATION, compute_logit_error, write_timm_model


@pytest.mark.parametrize("file_name", ["model.safetensors", "best.safetensors"])
def test_load_model_reads_directory_with_one_weights_file(file_name, tmp_path):
    write_timm_model(tmp_path, file_name, pretrained_cfg=CIFAR_NORMALISATION)
    assert compute_logit_error(load_model(tmp_path), "resnet20") < 1e-4


def test_load_model_rejects_directory_with_several_weights_files(tmp_path):
    write_timm_model(tmp_path, "best.safetensors")
    write_timm_model(tmp_path, "last.safetensors")
    with pytest.raises(InputError, match="several weights files"):
        load_model(tmp_path)
