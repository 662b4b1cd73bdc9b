"""The runs of a study."""

import pytest

from jaxrobust import InputError, Threat, Uniform
from jaxrobust.experiments import studies
from jaxrobust.experiments.config import parse_config
from jaxrobust.experiments.factories import make_smoothing, make_threat
from tests.unit.experiments.helpers import NEAREST_MEAN_MODEL, make_brightness_config


@pytest.fixture
def config():
    return make_brightness_config(
        "",
        model__run="",
        threat__contrast=(0.9, 1.2),
        smoothing__blur="uniform:3",
        study__noise=(2, 1),
        study__threat=(1, 1.5),
    )


def test_plan_trains_each_noise_on_unscaled_threat(config, tmp_path):
    parsed = [parse_config(run.config) for run in studies.plan(config, tmp_path, training=True)]
    assert [make_smoothing(run).blur for run in parsed] == [Uniform(3), Uniform(6)]
    assert {make_threat(run) for run in parsed} == {make_threat(parse_config(config))}


def test_plan_scores_each_model_on_each_threat(config, tmp_path):
    training_runs = studies.plan(config, tmp_path, training=True)
    scoring_runs = studies.plan(config, tmp_path, training=False)
    model_sources = [run.config.model.run for run in scoring_runs[::2]]
    assert model_sources == [str(run.workdir) for run in training_runs]
    expected = Threat(brightness=0.075, contrast=(-0.15, 0.3), clip=False)
    assert make_threat(parse_config(scoring_runs[3].config)) == expected
    runs = training_runs + scoring_runs
    assert len({run.workdir for run in runs}) == 6
    assert not any(studies.is_study(parse_config(run.config)) for run in runs)


def test_plan_scores_named_model_with_every_noise(config, tmp_path):
    config.model.run = NEAREST_MEAN_MODEL
    runs = studies.plan(config, tmp_path, training=False)
    assert {run.config.model.run for run in runs} == {NEAREST_MEAN_MODEL}


def test_plan_raises_for_threat_scaled_past_its_limits(config, tmp_path):
    config.study.threat = 100
    with pytest.raises(InputError, match="brightness"):
        studies.plan(config, tmp_path, training=False)
    assert not list(tmp_path.iterdir())
