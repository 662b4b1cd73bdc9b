"""A setting continues with the default attacks that it was started with."""

import numpy as np
import pytest

from jaxrobust.experiments.attacking import attack
from jaxrobust.experiments.config import parse_config
from jaxrobust.experiments.sweeps import plan_sweep, restore_recorded_defaults
from jaxrobust.reporting.summaries import summarize_attacks
from tests.unit.runs.helpers import LAUNCH_IDS, LAUNCHES, enter_stored_runs, load_launch_config


@pytest.fixture
def config(tmp_path, monkeypatch):
    """That of a run which release 0.2.0 attacked with its default, at two budgets."""
    enter_stored_runs(tmp_path, monkeypatch)
    return load_launch_config(*LAUNCHES[LAUNCH_IDS.index("adversarial-attack")])


def test_larger_limit_extends_stored_setting_without_follow_ups(config):
    config.threat.linf = "8/255"
    config.data.limit += 2
    rows = attack(config, "adversarial")
    assert [row["folder"] for row in rows] == ["attack/1"] * config.data.limit
    assert any(row["top1"] for row in rows[-2:])  # The current default would follow these up.
    assert all(list(row["attacks"]) == list(rows[0]["setting"]["attacks"]) for row in rows)
    assert "default attacks of release 0.2.0" in summarize_attacks(rows, "adversarial")


def test_new_setting_in_stored_run_gets_follow_ups(config, tmp_path):
    config.threat.linf = "8/255,0.1"
    points = plan_sweep(parse_config(config), np.zeros((1, 8, 8, 1)))
    points = restore_recorded_defaults(points, tmp_path / "runs/adversarial")
    assert ["follow_ups" in point.setting for point in points] == [False, True]
    assert [bool(point.options.follow_ups) for point in points] == [False, True]
