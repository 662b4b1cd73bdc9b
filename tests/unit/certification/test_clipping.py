"""Certificates for threats that clip the attacked image to [0, 1]."""

import io

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from jaxrobust import InputError, Path, Smoothing, Threat, certify, predict
from jaxrobust.certification.geometric import partition
from jaxrobust.certification.registry import make_method
from tests.unit.certification.helpers import TWO_TONE_IMAGES

pytestmark = pytest.mark.numerical

UNCLIPPED_BRIGHTNESS = Path(lambda image, t: image + t, lambda image, *_: 4.0, -0.1, 0.4)


def classify_by_std(images):
    """Returns class 1 if the standard deviation exceeds 0.1. Only clipping can lower it."""
    std = images.std((1, 2, 3))
    return 50 * jnp.stack([0.1 - std, std - 0.1], 1)


def test_default_brightness_certificate_holds_for_saved_png(key):
    smoothing = Smoothing(pixel=0.02, brightness=0.3)
    pixels = np.uint8(255 * (TWO_TONE_IMAGES[0, ..., 0] + 0.4).clip(0, 1))
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    attacked = np.asarray(Image.open(file))[None, ..., None]
    assert predict(classify_by_std, attacked, key=key, defense=smoothing).label[0] == 0
    clipped, unclipped = (
        certify(classify_by_std, TWO_TONE_IMAGES, key=key, threat=threat, smoothing=smoothing)
        for threat in (Threat(brightness=0.4), Threat(brightness=0.4, clip=False))
    )
    assert (clipped.certified[0], unclipped.certified[0]) == (False, True)
    assert 0.15 < clipped.radius[0] < 0.19


@pytest.mark.parametrize(
    ("fields", "min_end", "max_end"),
    [
        ({"contrast": (0, 0.6)}, 1.2, 0.81 / 0.62),
        ({"brightness": 0.4, "l2": 0.04}, 0.12, 0.17),
        ({"path": UNCLIPPED_BRIGHTNESS}, 0.15, 0.19),
    ],
    ids=["contrast", "brightness_l2", "path"],
)
def test_interval_ends_before_clipping_changes_label(fields, min_end, max_end, key):
    """The label changes when the darker half of the image passes 0.80 to 0.81."""
    options = {"key": key, "threat": Threat(**fields), "smoothing": Smoothing(pixel=0.02)}
    result = certify(classify_by_std, TWO_TONE_IMAGES, **options)
    assert not result.certified[0]
    assert min_end < result.interval[0, 1] < max_end


@pytest.mark.parametrize(("brightness", "expected"), [(0.1, True), (0.25, False)])
def test_scaling_with_brightness_is_certified_on_clipped_images(brightness, expected, key):
    threat = Threat(scaling=(0, 0.01), brightness=(0, brightness))
    options = {"key": key, "threat": threat, "smoothing": Smoothing(pixel=0.03)}
    assert certify(classify_by_std, TWO_TONE_IMAGES, **options).certified[0] == expected


def test_bound_shift_equals_distance_to_worst_clipped_attack():
    """On a grey image, a brightness and a parallel perturbation attain the bound."""
    grey = np.full((4, 4, 3), 0.5, np.float32)
    threat = Threat(rotation=1, brightness=0.2, l2=0.05)
    problem = make_method(threat, Smoothing(pixel=0.1, brightness=5.0), 0.001, grey.shape).problem
    centres, half_width = problem.split_brightness(partition.count_bands(problem))
    sample = problem.render(grey, np.float32([0, 1, centres[0]]))
    attacked = (grey - 0.2).clip(0, 1) - 0.05 / np.sqrt(grey.size)
    expected = np.linalg.norm(attacked - sample) / 0.1
    assert problem.bound_shift(0, half_width) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("fields", "noise", "options", "message"),
    [
        ({"brightness": 0.2}, {"brightness": 0.2}, {}, r"Smoothing\(pixel=0.12\).*clip=False"),
        ({"contrast": 0.2}, {"contrast": 0.2}, {}, r"Smoothing\(pixel=0.12\).*clip=False"),
        ({"blur": 4}, {"blur": 4}, {}, r"clip=False.*Smoothing\(blur=4\)"),
        ({"brightness": 0.2, "contrast": 0.2}, {"pixel": 1}, {}, r"clip=False.*contrast=0.2\)"),
        ({"brightness": 0.2}, {"pixel": 1}, {"method": "fixed"}, "must be path, .*clip=False"),
        ({"rotation": 5, "brightness": 0.2}, {"pixel": 1}, {"method": "anchors"}, "clip=False"),
        ({"rotation": 5, "brightness": 1}, {"pixel": 0.01}, {"max_draws": 999}, "clip=False"),
    ],
)
def test_make_method_suggests_clip_false_for_threat_without_proof(fields, noise, options, message):
    with pytest.raises(InputError, match=message) as error:
        make_method(Threat(**fields), Smoothing(**noise), 0.001, (4, 4, 1), **options)
    assert error.value.parameter == "clip"
