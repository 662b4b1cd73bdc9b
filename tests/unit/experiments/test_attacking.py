"""`attack` on a run directory. tests/integration/experiments has the sweeps and resumption."""

import pytest

from jaxrobust import InputError, load_results
from jaxrobust.experiments.attacking import attack
from tests.unit.experiments.helpers import NEAREST_MEAN_MODEL, make_pgd_config


def make_fgsm_config(data, **changes):
    defaults = {
        "model__run": NEAREST_MEAN_MODEL,
        "threat__linf": 0.25,
        "attack__names": "fgsm",
        "attack__checks": False,
    }
    return make_pgd_config(data, **defaults | changes)


@pytest.fixture(scope="module")
def attacked_workdir(small_data, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("attacked")
    attack(make_fgsm_config(small_data), workdir)
    return workdir


def test_attack_returns_stored_rows_with_their_setting(small_data, attacked_workdir):
    rows = attack(make_fgsm_config(small_data), attacked_workdir)
    assert rows == load_results(attacked_workdir)
    assert [row["id"] for row in rows] == list(range(0, 48, 4))
    assert all(row["success"] and row["setting"]["budget"] == 0.25 for row in rows)


def test_attack_raises_for_adversarial_test_data(attacked_workdir, tmp_path):
    with pytest.raises(InputError, match="contains adversarial images"):
        attack(make_fgsm_config(attacked_workdir / "attack/1"), tmp_path)


def test_attack_raises_for_changed_data(small_data, attacked_workdir):
    with pytest.raises(InputError, match="other settings: data"):
        attack(make_fgsm_config(small_data, data__every=2), attacked_workdir)


def test_attack_counts_nan_logits_as_incorrect(small_data, tmp_path):
    model = NEAREST_MEAN_MODEL.replace("load_classifier", "load_nan_classifier")
    with pytest.warns(UserWarning, match="near chance"):
        rows = attack(make_fgsm_config(small_data, model__run=model), tmp_path)
    assert not any(row["top1"] or row["top5"] for row in rows)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"threat__linf": 0}, "needs a budget"),
        ({"threat__linf": "4/255,8"}, "Did you mean 8/255"),
        ({"threat__rotation": 5}, "but not linf"),
        ({"attack__names": "pgd,apgd"}, "must be one of"),
        ({"attack__steps": (5, -1)}, "attack.steps must be"),
        ({"defense": "barrage", "attack__k": (1, 2)}, "k goes up to 2"),
        ({"defense": "barrage", "attack__gradient": "exact,bdpa", "attack__k": 1}, "one of exact"),
        ({"defense": "barrage", "attack__gradient": "bpda"}, "attack.surrogates=DIR"),
        ({"defense": "barrage", "attack__alone": "jpeg"}, "must be one of precision"),
        (dict.fromkeys(["attack__steps", "attack__samples"], tuple(range(1, 200))), "the limit"),
    ],
)
def test_attack_raises_before_storing_for_invalid_config(small_data, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        attack(make_pgd_config(small_data, model__run=NEAREST_MEAN_MODEL, **changes), tmp_path)
    assert not list(tmp_path.iterdir())
