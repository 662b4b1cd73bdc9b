"""`certify` and `load_votes` on a run directory."""

import numpy as np
import pytest

from jaxrobust import InputError, Threat, load_results, load_votes
from jaxrobust.cli.commands import execute_command
from jaxrobust.data import load_dataset
from jaxrobust.experiments.certifying import certify
from tests.unit.experiments.helpers import make_brightness_config


def make_fixed_config(data, **changes):
    return make_brightness_config(data, certify__method="fixed", certify__max_draws=300, **changes)


@pytest.fixture(scope="module")
def fixed_workdir(small_data, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("fixed")
    certify(make_fixed_config(small_data), workdir)
    return workdir


def test_fixed_method_reports_radii_beyond_threat(small_data, fixed_workdir):
    summary = execute_command("certify", make_fixed_config(small_data), str(fixed_workdir))
    assert "up to brightness 0.1 " in summary
    rows = load_results(fixed_workdir)
    assert all(row["certified_correct"] and row["radius"] > 0.05 for row in rows)


def test_load_votes_certifies_another_threat(fixed_workdir):
    radii = np.array([row["radius"] for row in load_results(fixed_workdir)])
    brightness = np.median(radii) + 1e-5
    result = load_votes(fixed_workdir).certify(Threat(brightness=brightness, clip=False))
    np.testing.assert_array_equal(result.certified_correct, radii > brightness)
    np.testing.assert_array_equal(result.radius, radii)


def test_load_votes_raises_for_sequential_method(small_data, tmp_path):
    certify(make_brightness_config(small_data, certify__max_draws=300), tmp_path)
    with pytest.raises(InputError, match=r"requires certify\.method='fixed'.*'sequential'"):
        load_votes(tmp_path)


def test_certify_raises_for_changed_distribution(small_data, fixed_workdir):
    with pytest.raises(InputError, match=r"smoothing\.brightness was laplace:0\.05"):
        certify(make_fixed_config(small_data, smoothing__brightness=0.05), fixed_workdir)


def test_certify_ignores_invalid_fields_of_other_commands(small_data, tmp_path):
    unused = {"evaluate__k": "many", "attack__steps": -1, "train__epochs": 0, "data__holdout": -1}
    assert len(certify(make_fixed_config(small_data, **unused), tmp_path)) == 6


def test_certify_computes_only_new_rows_when_limit_changes(small_data, fixed_workdir, tmp_path):
    expected = load_results(fixed_workdir)
    assert certify(make_fixed_config(small_data, data__limit=4), tmp_path) == expected[:4]
    assert certify(make_fixed_config(small_data, data__limit=2), tmp_path) == expected[:2]
    assert certify(make_fixed_config(small_data), tmp_path) == expected == load_results(tmp_path)
    assert sum(path.read_text().count("\n") for path in tmp_path.glob("certify/*.jsonl")) == 6


def test_certify_warns_for_shifted_labels(small_data, tmp_path):
    data = load_dataset(small_data)
    np.savez(tmp_path / "shifted.npz", images=data.images, labels=(data.labels + 1) % 3)
    with pytest.warns(UserWarning, match="near chance"):
        certify(make_fixed_config(tmp_path / "shifted.npz", data__limit=10), tmp_path / "run")
