"""The settings of an attack sweep."""

import numpy as np
import pytest

from jaxrobust.configs import get_config
from jaxrobust.experiments.config import parse_config
from jaxrobust.experiments.sweeps import plan_sweep
from tests.unit.experiments.helpers import make_pgd_config

IMAGES = np.zeros((1, 32, 32, 3))
SETTING_COUNTS = {
    "adversarial": 1,
    "advrt": 1,
    "table1": 2,
    "transforms": 25,
    "figure2": 10,
    "figure3": 11,
    "figure4": 11,
    "figure5": 5,
    "ensembles": 3,
    "long": 4,
}


def plan_shipped_sweep(name):
    config = get_config(name)
    config.attack.gradient = "exact"
    return plan_sweep(parse_config(config), IMAGES)


@pytest.mark.parametrize("dataset", ["cifar10", "imagenet"])
@pytest.mark.parametrize(("experiment", "expected"), SETTING_COUNTS.items())
def test_plan_sweep_expands_bart_experiment(dataset, experiment, expected):
    assert len(plan_shipped_sweep(f"{dataset}_{experiment}")) == expected


def test_plan_sweep_isolates_each_transform_for_alone_all():
    points = plan_shipped_sweep("cifar10_transforms")
    for setting, options in points:
        assert [transform.name for transform in options.defense.members()] == [setting["alone"]]
    assert len({point.setting["alone"] for point in points}) == 25


def test_plan_sweep_drops_repeated_settings():
    config = make_pgd_config("", threat__linf="0.25,1/4", attack__steps=(5, 9, 5))
    points = plan_sweep(parse_config(config), IMAGES)
    assert [point.setting["steps"] for point in points] == [5, 9]
