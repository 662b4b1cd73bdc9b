"""Library objects from a parsed config."""

import pytest

from jaxrobust import InputError, Smoothing, Threat
from jaxrobust.configs import get_config, list_config_names
from jaxrobust.configs.tss import PUBLISHED
from jaxrobust.experiments.config import parse_config
from jaxrobust.experiments.factories import (
    make_certification_method,
    make_certified_smoothing,
    make_evaluated_defenses,
    make_smoothing,
    make_threat,
    make_threats,
)
from tests.unit.experiments.helpers import IMAGE_SHAPES, make_barrage_config, make_config


def make_parsed_config(name, **changes):
    return parse_config(make_config(name, "", {}, changes))


def test_shipped_config_gives_threat_and_smoothing_of_paper():
    config = make_parsed_config("mnist_scaling_brightness_l2_paper")
    assert make_threat(config) == Threat(scaling=0.5, brightness=0.5, l2=0.05, clip=False)
    assert make_smoothing(config) == Smoothing(pixel=0.12, brightness=0.5)


def test_make_threat_raises_for_several_budgets():
    with pytest.raises(InputError, match=r"threat\.linf .* Only attack takes several budgets"):
        make_threat(make_parsed_config("photos", threat__linf="4/255,8/255"))


def test_make_threat_ignores_invalid_budget_that_is_overridden():
    config = make_parsed_config("photos_rotation", threat__linf="1/0")
    assert make_threat(config, linf=0) == Threat(rotation=30)


def test_make_threats_returns_one_threat_for_each_budget():
    config = make_parsed_config("photos_rotation", threat__l2="1/2,1")
    assert make_threats(config) == [Threat(rotation=30, l2=0.5), Threat(rotation=30, l2=1)]


def test_certified_smoothing_is_none_only_for_undefended_translation():
    assert make_certified_smoothing(make_parsed_config("mnist_translation", defense="none")) is None
    assert make_certified_smoothing(make_parsed_config("mnist_translation"))
    assert make_certified_smoothing(make_parsed_config("mnist_rotation", defense="none"))


def test_make_certification_method_accepts_every_tss_config():
    row_counts = [sum(name.startswith(data) for name in PUBLISHED) for data in IMAGE_SHAPES]
    assert row_counts == [11, 14, 11]
    for name in list_config_names():
        config = parse_config(get_config(name))
        if config.published in PUBLISHED:
            method = make_certification_method(config, IMAGE_SHAPES[name.split("_")[0]])
            if method.request.method == "sequential":
                assert method.problem.compute_tolerance() > 1e-4


def test_make_evaluated_defenses_returns_barrages_in_rising_order():
    defenses = make_evaluated_defenses(parse_config(make_barrage_config("")), (8, 8, 1))
    assert [(k, barrage.k) for k, barrage in defenses.items()] == [(0, 0), (3, 3)]
