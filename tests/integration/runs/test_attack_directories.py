"""Resuming the numbered directories of an attack sweep."""

import shutil
from unittest import mock

from jaxrobust import load_results
from jaxrobust.experiments.attacking import attack
from jaxrobust.experiments.certifying import certify
from jaxrobust.reporting.summaries import summarize_attacks
from jaxrobust.runs import results
from jaxrobust.runs.adversarial_images import load_adversarial_images
from tests.unit.runs.helpers import make_threshold_config


def test_attack_ignores_rows_of_overwritten_copy(tmp_path):
    config = make_threshold_config(tmp_path, threat__l2="0.05,0.1")
    assert all(row["top1"] for row in attack(config, tmp_path / "local"))
    config = make_threshold_config(tmp_path, threshold=0.549, data__limit=1)
    attack(config, tmp_path / "remote")
    shutil.copytree(tmp_path / "remote", tmp_path / "local", dirs_exist_ok=True)
    assert [row["top1"] for row in load_results(tmp_path / "local")] == [0]
    assert len(load_adversarial_images(tmp_path / "local/attack/1")) == 1


def test_resumed_sweep_reads_each_file_once(tmp_path):
    config = make_threshold_config(tmp_path, data__limit=1)
    certify(config, tmp_path / "run")
    config.threat.l2 = (0.01, 0.02, 0.03, 0.04)
    expected = attack(config, tmp_path / "run")
    with (
        mock.patch.object(results, "read_setting", wraps=results.read_setting) as read_setting,
        mock.patch.object(results, "_parse_file", wraps=results._parse_file) as parse_file,
    ):
        assert attack(config, tmp_path / "run") == expected
        summarize_attacks(expected, tmp_path / "run")
    paths = [call.args[0] for call in read_setting.call_args_list + parse_file.call_args_list]
    assert len(paths) == len(set(paths)) == 9
