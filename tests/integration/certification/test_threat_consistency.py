"""Attacks, training, configs and stored runs define a threat as the certificates do."""

import json

import jax
import numpy as np
import pytest

from jaxrobust import InputError, Laplace, Smoothing, Threat, Uniform, attack
from jaxrobust.configs import get_config, list_config_names
from jaxrobust.configs.tss import PUBLISHED
from jaxrobust.data.pipeline import Batch
from jaxrobust.experiments.config import parse_config
from jaxrobust.experiments.factories import make_threat
from jaxrobust.experiments.training import make_augmentation
from jaxrobust.runs import migrations
from jaxrobust.runs.encoding import encode_threat, format_threat
from tests.reference import oracles
from tests.unit.certification.helpers import TWO_TONE_IMAGES


@pytest.mark.parametrize("smoothing", [None, Smoothing(translation=2)], ids=str)
def test_attack_raises_input_error_for_translation_below_one_pixel(smoothing, key):
    threat = Threat(translation=0.9)
    with pytest.raises(InputError, match="contains no shift"):
        attack(None, TWO_TONE_IMAGES, [1], key=key, threat=threat, defense=smoothing)


@pytest.mark.numerical
@pytest.mark.parametrize("clip", [True, False])
def test_attack_clips_transformation_and_perturbation(clip, key):
    # A brighter image is closer to class 0.
    model = oracles.make_linear_classifier(np.full((4, 4, 1), -1 / 16), -2)
    threat = Threat(brightness=0.2, l2=0.2, clip=clip)
    result = attack(model, TWO_TONE_IMAGES, [1], key=key, threat=threat, attacks="grid", attempts=5)
    expected = [0.82 + 0.2 / 8**0.5, 1] if clip else [0.87, 1.23]
    np.testing.assert_allclose(result.images[0, [0, -1], 0, 0], expected, atol=1e-3)


def make_relighting_augmentation(clip):
    config = get_config("photos")
    config.threat.update(brightness=(0, 0.2), contrast=(0, 0.1), clip=clip)
    config.train.update(margin=1.0, flip=False)
    return make_augmentation(parse_config(config), TWO_TONE_IMAGES.shape[1:])


def test_augmentation_samples_brightness_and_contrast_for_clipped_threat(key):
    batch = Batch(TWO_TONE_IMAGES.repeat(200, 0), *np.arange(600).reshape(3, -1))
    copies = np.asarray(jax.jit(make_relighting_augmentation(clip=True))(key, batch))
    assert copies.max() == 1
    assert 0.62 <= copies[:, :, 0].min() < 0.65
    assert 0.87 < copies[:, :, 0].max() <= 0.82 * 1.1


def test_augmentation_omits_brightness_and_contrast_for_unclipped_threat():
    augmentation = make_relighting_augmentation(clip=False)
    assert (augmentation.brightness, augmentation.contrast) == (None, None)


def test_only_tss_configs_are_unclipped():
    configs = {name: get_config(name) for name in list_config_names()}
    tss_configs = [config for config in configs.values() if config.published in PUBLISHED]
    assert tss_configs
    assert not any(make_threat(parse_config(config)).clip for config in tss_configs)
    assert all(make_threat(parse_config(configs[x])).clip for x in ("demo", "photos_rotation"))


@pytest.mark.parametrize(
    ("threat", "text", "matches_format_1"),
    [
        (Threat(brightness=0.2), "brightness=0.2, clip=True", False),
        (Threat(brightness=0.2, clip=False), "brightness=0.2, clip=False", True),
        (Threat(rotation=(-5, 10)), "rotation=[-5.0, 10.0]", True),
        (Threat(l2=0.5), "l2=0.5", True),
    ],
    ids=str,
)
def test_stored_threat_records_clip_where_it_affects_results(threat, text, matches_format_1):
    fields = json.loads(json.dumps(encode_threat(threat)))
    assert format_threat(fields) == text
    legacy_fields = {name: value for name, value in fields.items() if name != "clip"}
    assert (migrations.add_legacy_values(legacy_fields, "threat") == fields) == matches_format_1


@pytest.mark.parametrize(
    ("record_type", "fields", "message"),
    [
        (Threat, {"clip": "no"}, "clip must be True or False"),
        (Threat, {"blur": 1, "padding": "black"}, "no effect"),
        (Threat, {"translation": 1, "padding": "reflect"}, "one of wrap, black"),
        (Smoothing, {"blur": Laplace(1)}, "Exponential or Uniform or FoldedGaussian"),
        (Smoothing, {"blur": Uniform(-1)}, "at least 0"),
    ],
)
def test_threat_and_smoothing_raise_input_error_for_invalid_field(record_type, fields, message):
    with pytest.raises(InputError, match=message):
        record_type(**fields)
