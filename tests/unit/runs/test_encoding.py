"""Threats and defenses survive a round trip through their stored JSON."""

import json

import pytest

from jaxrobust import Smoothing, Threat
from jaxrobust.defenses.distributions import Laplace, Uniform
from jaxrobust.runs.encoding import (
    decode_smoothing,
    decode_threat,
    encode_defense,
    encode_threat,
    format_threat,
)
from jaxrobust.threats.parametric import saturating_brightness


def convert_to_json(value):
    return json.loads(json.dumps(value))


@pytest.mark.parametrize(
    "threat",
    [
        Threat(rotation=(-5, 10), brightness=0.2),
        Threat(scaling=(0.8, 1.1), l2=0.05, clip=False),
        Threat(translation=3, padding="black", clip=False),
        Threat(path=saturating_brightness((-0.1, 0.3)), clip=False),
    ],
    ids=repr,
)
def test_decode_threat_inverts_encode_threat(threat):
    assert decode_threat(convert_to_json(encode_threat(threat))) == threat


def test_format_threat_shows_clip_only_where_it_affects_results():
    assert format_threat(encode_threat(Threat(rotation=30))) == "rotation=30"
    assert format_threat(encode_threat(Threat(brightness=0.5))) == "brightness=0.5, clip=True"


def test_decode_smoothing_inverts_encode_defense():
    smoothing = Smoothing(brightness=Laplace(1 / 3), translation=2, blur=Uniform(46), disc=True)
    assert decode_smoothing(convert_to_json(encode_defense(smoothing))["smoothing"]) == smoothing


def test_encode_defense_stores_only_the_keys_of_format_1_for_pixel_noise():
    expected = {"smoothing": {"pixel": 0.25, "brightness": 0.0, "disc": False}}
    assert encode_defense(Smoothing(pixel=0.25)) == expected


def test_encode_defense_raises_for_unidentified_function():
    with pytest.raises(TypeError, match="cannot be stored"):
        encode_defense(lambda keys, images: images)
