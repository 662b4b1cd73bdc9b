"""Parsing a ConfigDict into typed sections."""

import dataclasses
import json

import pytest

from jaxrobust import InputError, Uniform
from jaxrobust.configs import get_config, list_config_names
from jaxrobust.configs.base import make_base_config
from jaxrobust.experiments.config import parse_config, parse_recorded_config


def parse_with_field(name, value):
    config = make_base_config()
    config.update_from_flattened_dict({name: value})
    return parse_config(config)


def get_field(config, name):
    section, field = name.split(".")
    return getattr(getattr(config, section), field)


def test_sections_have_the_fields_of_the_base_config():
    expected = make_base_config().to_dict()
    actual = dataclasses.asdict(parse_config(make_base_config()))
    assert actual.keys() - {"encoded"} == expected.keys()
    for name, section in expected.items():
        if isinstance(section, dict):
            assert actual[name].keys() == section.keys()


def test_parse_config_accepts_every_field_of_every_shipped_config():
    for name in list_config_names():
        dataclasses.asdict(parse_config(get_config(name)))  # Reads every field.


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("threat.linf", "0.5/255", (0.5 / 255,)),
        ("threat.linf", "8/255.", (8 / 255,)),
        ("threat.linf", "1e-1 / 255", (0.1 / 255,)),
        ("threat.linf", "0.5/255,1/255,0.1", (0.5 / 255, 1 / 255, 0.1)),
        ("threat.linf", "(0.5/255, 1/255)", (0.5 / 255, 1 / 255)),
        ("threat.l2", ["1/2", 1], (0.5, 1.0)),
        ("threat.linf", 0, None),
        ("threat.scaling", "1/4", 0.25),
        ("threat.rotation", [-10, 30], (-10, 30)),
        ("smoothing.blur", "uniform:9/2", Uniform(4.5)),
        ("train.blur", "uniform:46", Uniform(46)),
        ("train.blur", 0, None),
        ("attack.names", "pgd, mot", ("pgd", "mot")),
        ("attack.names", "", None),
        ("attack.steps", 5, (5,)),
        ("attack.steps", 0, None),
        ("attack.k", 0, (0,)),
        ("weights.mean", 0, 0),
        ("weights.mean", "", None),
        ("study.noise", (2, 1, 2), (1.0, 2.0)),
    ],
)
def test_parse_config_converts_field(name, value, expected):
    assert get_field(parse_with_field(name, value), name) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("threat.linf", text) for text in ("1/0", "1/", "1/2/3", "1/inf", "nan/255", "-1/255")),
        ("threat.linf", "1e999/255"),
        ("threat.rotation", "ten"),
        ("smoothing.blur", "cauchy:3"),
        ("evaluate.k", ()),
        ("attack.steps", (5, -1)),
        ("train.epochs", 0),
        ("study.threat", ()),
    ],
)
def test_invalid_field_raises_only_when_read(name, value):
    config = parse_with_field(name, value)
    assert config.threat.blur == 0
    with pytest.raises(InputError, match=name):
        get_field(config, name)


def test_threat_section_raises_for_unknown_field():
    config = make_base_config().unlock()
    config.threat.rotaton = 30
    with pytest.raises(InputError, match=r"no such field: threat\.rotaton"):
        _ = parse_config(config).threat


def test_encoded_config_is_unparsed_json_with_absolute_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "test.npz").touch()
    config = get_config("photos_barrage")
    config.data.update(train="missing.npz", test="test.npz")
    expected = json.loads(config.to_json_best_effort())
    expected["data"]["test"] = str(tmp_path / "test.npz")
    assert parse_config(config).encoded == expected


def test_parse_recorded_config_uses_defaults_for_missing_fields():
    config = parse_recorded_config({"threat": {"rotation": [-10, 30]}})
    assert config.threat.rotation == (-10, 30)
    assert config.threat.clip
    assert config.data.every == 1
