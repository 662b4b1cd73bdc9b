"""The points of a threat's parameter space, and the images that they render."""

import math

import jax
import numpy as np
import pytest

from jaxrobust import Path, Threat, saturating_brightness
from jaxrobust.threats.parameter_space import ParameterSpace
from jaxrobust.transforms import spectral_blur
from tests.reference import oracles

IMAGE = oracles.load_digit()[4:24:2, 4:24:2]
THREAT = Threat(
    rotation=(-10, 0.1),
    scaling=0.3,
    brightness=0.1,
    contrast=0.3,
    blur=2,
    translation=3.7,
    path=saturating_brightness(0.1),
    clip=False,
)


def sample_projected_points(space, rng):
    """Returns the projections of points from inside and outside the box."""
    fractions = rng.uniform(-0.3, 1.3, (300, len(space.axis_names)))
    return space.project_points(space.interpolate_bounds(fractions))


def test_project_points_returns_points_within_threat(rng):
    space = ParameterSpace(THREAT, IMAGE.shape)
    for values in map(space.describe_point, sample_projected_points(space, rng)):
        assert math.hypot(*values["translation"]) <= 3.7
        for name in ("rotation", "scaling", "brightness", "contrast", "blur"):
            identity = 1 if name in ("scaling", "contrast") else 0
            low, high = np.add(THREAT.range(name), identity)
            assert low <= values[name] <= high


@pytest.mark.numerical
def test_render_image_applies_values_of_describe_point(rng):
    space = ParameterSpace(THREAT, IMAGE.shape)
    point = sample_projected_points(space, rng)[-1]
    values = space.describe_point(point)
    expected = np.clip(IMAGE + values["saturating_brightness"], 0, 1)
    expected = oracles.rotate_image(expected, values["rotation"])
    expected = oracles.scale_image(expected, values["scaling"])
    expected = jax.jit(lambda image: spectral_blur(image, values["blur"], wrap=True))(expected)
    expected = np.roll(expected, np.negative(values["translation"]), (0, 1))
    expected = values["contrast"] * (expected + values["brightness"])
    actual = jax.jit(lambda point: space.render_image(IMAGE, point))(point)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_render_batch_uses_new_value_captured_by_path():
    state = {}
    path = Path(lambda image, t: image + state["gain"] * t, lambda *_: 1.0, 0, 1)
    for gain in (0.25, 0.5):
        state["gain"] = gain
        space = ParameterSpace(Threat(path=path, clip=False), IMAGE.shape)
        actual = space.render_batch(IMAGE[None], np.ones((1, 1), np.float32))
        np.testing.assert_allclose(actual[0], IMAGE + gain, atol=1e-6)


def test_sample_points_is_uniform_over_integer_shifts():
    space = ParameterSpace(Threat(translation=2), IMAGE.shape)
    points = space.sample_points(np.random.RandomState(0), 13_000)
    _, counts = np.unique(points, axis=0, return_counts=True)
    assert len(counts) == 13
    assert abs(counts - 1000).max() < 110
