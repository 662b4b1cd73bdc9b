import argparse

import numpy as np
import pytest

from jaxrobust import InputError, load_model
from jaxrobust.models.loading import import_model
from tests.unit.models.checkpoint_files import make_state_dict, write_checkpoint
from tests.unit.models.helpers import CIFAR_NORMALISATION, compute_logit_error

PLAIN = make_state_dict("mnist", "1.")
AVERAGED = make_state_dict("mnist", "1.", scale=0.5)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.pt"


def add_prefix(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def assert_has_weights(model, tensors):
    np.testing.assert_array_equal(
        model.variables["params"]["Dense_2"]["bias"], tensors["1.13.bias"]
    )


@pytest.mark.parametrize(
    "key", ["state_dict_ema", "model_ema", "ema", "modelEMA", "swa_state_dict", "averaged_model"]
)
def test_load_model_names_both_keys_for_plain_and_averaged_weights(key, path):
    write_checkpoint(path, {key: AVERAGED, "state_dict": PLAIN})
    with pytest.raises(InputError, match=f"'state_dict', '{key}'") as error:
        load_model(path)
    assert error.value.parameter == "state_dict_key"


def test_load_model_requires_key_if_average_is_pickled_module(path):
    write_checkpoint(path, {"model": PLAIN, "ema": argparse.Namespace(_modules={})})
    with pytest.raises(InputError, match="'model', 'ema'"):
        load_model(path)
    with pytest.raises(InputError, match="pickled module"):
        load_model(path, state_dict_key="ema")


@pytest.mark.parametrize(
    ("contents", "plain_key", "averaged_key"),
    [
        ({"state_dict": PLAIN, "state_dict_ema": AVERAGED}, "state_dict", "state_dict_ema"),
        ({"student": PLAIN, "teacher": {"weights": AVERAGED}}, "student", "teacher"),
        ([PLAIN, AVERAGED], "0", "1"),
        (
            {"net": add_prefix("a.", PLAIN) | add_prefix("b.", AVERAGED)},
            "net/a.1",
            "net/b.1",
        ),
    ],
    ids=["ema", "nested", "list", "wrapper"],
)
def test_load_model_returns_weights_of_state_dict_key(contents, plain_key, averaged_key, path):
    write_checkpoint(path, contents)
    with pytest.raises(InputError, match="2 different sets of weights"):
        load_model(path)
    for key, expected in ((plain_key, PLAIN), (averaged_key, AVERAGED)):
        assert_has_weights(load_model(path, mean=0, std=1, state_dict_key=key), expected)


@pytest.mark.parametrize(
    "contents",
    [
        {"schema": AVERAGED, "state_dict": PLAIN},
        {"state_dict": PLAIN, "ema": add_prefix("module.", PLAIN)},
        {"ema": PLAIN | {"n_averaged": np.ones(())}},
    ],
    ids=["conventional_key", "equal_average", "only_average"],
)
def test_load_model_needs_no_key_for_unambiguous_checkpoint(contents, path):
    assert_has_weights(load_model(write_checkpoint(path, contents)), PLAIN)


def test_load_model_lists_keys_for_unknown_key(path):
    with pytest.raises(InputError, match="state_dict_key='ema', only 'net'"):
        load_model(write_checkpoint(path, {"net": PLAIN}), state_dict_key="ema")


def test_import_model_selects_plain_weights_only_for_their_recorded_fingerprint(path):
    fingerprint = import_model(write_checkpoint(path, PLAIN)).fingerprint()
    write_checkpoint(path, {"state_dict_ema": AVERAGED, "state_dict": PLAIN})
    assert_has_weights(import_model(path, recorded_fingerprints=[fingerprint]), PLAIN)
    with pytest.raises(InputError, match="state_dict_ema"):
        import_model(path, recorded_fingerprints=["0" * 16])


def test_load_model_matches_pytorch_logits_for_network_stored_twice(path):
    """The names are those of MadryLab/robustness."""
    statistics = {f"new_{name}": np.array(values) for name, values in CIFAR_NORMALISATION.items()}
    tensors = {
        **add_prefix("module.normalizer.", statistics),
        **make_state_dict("resnet20", "module.model."),
        **add_prefix("module.attacker.normalize.", statistics),
        **make_state_dict("resnet20", "module.attacker.model."),
    }
    model = load_model(write_checkpoint(path, {"model": tensors}))
    assert compute_logit_error(model, "resnet20") < 1e-4
