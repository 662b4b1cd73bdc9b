import jax
import numpy as np
import pytest

from jaxrobust import InputError, load_model
from jaxrobust.models.loading import import_model
from tests.helpers import write_weights
from tests.unit.models.helpers import CIFAR_NORMALISATION, compute_logit_error

MEAN = CIFAR_NORMALISATION["mean"]
STD = CIFAR_NORMALISATION["std"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


@pytest.mark.parametrize(
    ("name", "prefix", "extra_tensors", "options"),
    [
        ("mnist", "1.", {}, {}),
        ("resnet20", "1.", {}, CIFAR_NORMALISATION | {"fold": False}),
        ("resnet20", "module.", {}, CIFAR_NORMALISATION),
        ("resnet20", "1.module.", {"0.mean": MEAN, "0.std": STD}, CIFAR_NORMALISATION),
        ("resnet20", "net.", {"norm.mu": [[MEAN]], "norm.sigma": STD}, {}),
    ],
)
def test_load_model_matches_pytorch_logits(name, prefix, extra_tensors, options, path):
    model = load_model(write_weights(path, name, prefix, extra_tensors), **options)
    assert compute_logit_error(model, name) < 1e-4
    assert ("batch_stats" in model.variables) == ("fold" in options)


def test_load_model_in_bfloat16_returns_approximate_float32_logits(path):
    write_weights(path, "resnet20", "1.")
    model = load_model(path, dtype="bfloat16", **CIFAR_NORMALISATION)
    assert 1e-3 < compute_logit_error(model, "resnet20") < 0.3
    jaxpr = jax.make_jaxpr(model)(np.zeros((1, 32, 32, 3), "f4"))
    layer_lines = [
        line
        for line in str(jaxpr).splitlines()
        if "conv_general_dilated" in line or "dot_general" in line
    ]
    assert sum(":bf16[" in line for line in layer_lines) == 21
    assert jaxpr.out_avals[0].dtype == np.float32


def test_imported_model_has_fingerprint_that_runs_stored(path):
    model = load_model(write_weights(path, "mnist", "1."), mean=0.4, std=0.2)
    assert model.fingerprint() == "78e0914347d90093"


def test_import_model_lists_every_mismatched_tensor(path):
    changes = {"layer2.1.bn1.bias": None, "fc2.weight": [1], "fc.bias": [0]}
    message = (
        r"missing: layer2.1.bn1.bias; extra: fc2.weight; misshapen: fc.bias \(1,\)\. "
        r".*load_model\(module"
    )
    with pytest.raises(InputError, match=message):
        import_model(write_weights(path, "resnet20", "", changes), (MEAN, STD))


@pytest.mark.parametrize(
    ("prefix", "extra_tensors", "options", "message"),
    [
        ("", {}, {}, r"no normalisation metadata.*0\.201\)'\.$"),
        ("1.", {}, {}, r"no normalisation metadata.*SmoothAdv"),
        ("", {"mean": [0.1], "std": [0.3]}, CIFAR_NORMALISATION, "contains the normalisation"),
    ],
)
def test_load_model_rejects_unknown_or_conflicting_normalisation(
    prefix, extra_tensors, options, message, path
):
    with pytest.raises(InputError, match=message) as error:
        load_model(write_weights(path, "resnet20", prefix, extra_tensors), **options)
    assert error.value.parameter == "normalisation"


def test_import_model_names_tensor_that_is_not_finite(path):
    with pytest.raises(InputError, match=r"not finite: 1\.0\.bias"):
        import_model(write_weights(path, "mnist", "1.", {"1.0.bias": [np.nan] * 32}))


def test_load_model_rejects_mean_without_std(path):
    with pytest.raises(InputError, match="both mean and std"):
        load_model(write_weights(path, "resnet20"), mean=0.5)


def test_import_model_assumes_usual_normalisation_for_recorded_fingerprint(path):
    expected = import_model(write_weights(path, "resnet20", "1."), (MEAN, STD))
    actual = import_model(path, recorded_fingerprints=[expected.fingerprint()])
    assert actual.architecture == expected.architecture
