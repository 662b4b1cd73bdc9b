"""Finding runs, and the warnings about those that are unfinished."""

import pytest

from jaxrobust import InputError
from jaxrobust.reporting.measurements import find_runs
from tests.unit.reporting.helpers import read_groups, write_attack_run, write_record


def list_warnings(root):
    warnings = []
    read_groups(root, warnings)
    return [warning.partition(" is unfinished: ")[2] for warning in warnings]


def test_find_runs_raises_for_directory_without_run(tmp_path):
    with pytest.raises(InputError, match="holds no run"):
        find_runs([tmp_path])


def test_read_run_warns_about_unfinished_training(tmp_path):
    write_record(tmp_path, "train", "demo", {"steps": 90})
    (tmp_path / "train/30").mkdir()
    assert list_warnings(tmp_path) == ["training is at step 30 of 90."]


def test_read_run_warns_about_unstarted_runs_of_study(tmp_path):
    write_record(tmp_path, "study", "mnist_variance_study", {})
    assert list_warnings(tmp_path) == ["5 run(s) of its study have no results yet."]


def test_read_run_warns_about_unstarted_attack_settings(tmp_path):
    write_attack_run(tmp_path, [(5, 16)], unstarted_count=2)
    assert list_warnings(tmp_path) == ["2 setting(s) have no rows yet."]


def test_attack_with_bpda_alone_has_caveat(tmp_path):
    write_attack_run(tmp_path, [(5, 8)])
    (group,) = read_groups(tmp_path)
    assert "bpda alone can overstate" in group.notes[0]
