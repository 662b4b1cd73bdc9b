"""User-defined paths, and the built-in ones for saturating brightness and contrast."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrobust import InputError, Path, Threat, certify, saturating_brightness
from jaxrobust.certification.geometric.custom_path import CustomArcLengthBound
from jaxrobust.ops.elementary import compute_exp
from jaxrobust.runtime.backend import use_profile
from jaxrobust.threats.parametric import make_saturating_contrast
from tests.reference import oracles
from tests.unit.certification.geometric.helpers import WORST_CASE_IMAGES, measure_arcs
from tests.unit.certification.helpers import DIGIT, PIXEL_NOISE

pytestmark = pytest.mark.numerical

FADE_PATH = Path(lambda image, t: image * t, lambda image, *_: jnp.linalg.norm(image), 0.2, 1.5, 1)


def measure_arc(path, image):
    (arc,) = measure_arcs(CustomArcLengthBound(path, image.shape), image)
    return arc


def assert_length_is_sound_and_tight(arc, parameters, images):
    chords = np.linalg.norm(np.diff(images, axis=0), axis=1)
    assert (chords <= np.diff(np.interp(parameters, arc.parameters, arc.length))).all()
    assert arc.length[-1] < 1.01 * chords.sum()


@pytest.mark.parametrize("name", ["noise", "checkerboard", "white"])
def test_length_is_sound_and_tight_for_saturating_brightness(name):
    image = WORST_CASE_IMAGES[name]
    arc = measure_arc(saturating_brightness((-0.7, 0.3)), image)
    assert arc.parameters[0] <= -0.7
    assert arc.parameters[-1] >= 0.3
    changes = np.interp(np.arange(512 * 4 + 1) / 4, np.arange(513), arc.parameters)
    assert_length_is_sound_and_tight(arc, changes, (image.ravel() + changes[:, None]).clip(0, 1))


def test_length_is_sound_and_tight_for_saturating_contrast():
    image = WORST_CASE_IMAGES["noise"]
    arc = measure_arc(make_saturating_contrast(0.3, 3), image)
    factors = np.linspace(0.3, 3, 2000)
    assert_length_is_sound_and_tight(arc, factors, (image.ravel() * factors[:, None]).clip(0, 1))


def test_certify_keeps_false_certificate_rate_within_alpha_for_saturating_brightness(key):
    """The model needs contrast between digit and background, which only clipping reduces."""
    weights = DIGIT - DIGIT.mean()
    model = oracles.make_linear_classifier(weights, (weights * np.clip(DIGIT + 0.4, 0, 1)).sum())
    copies = np.repeat(DIGIT[None], 60, 0)
    options = {"key": key, "smoothing": PIXEL_NOISE, "alpha": 0.2, "max_draws": 2000}
    result = certify(model, copies, threat=Threat(path=saturating_brightness((0, 0.4))), **options)
    assert result.certified.mean() <= 0.2
    assert np.median(result.interval[:, 1]) > 0.3


def test_certify_measures_radius_from_identity_of_path(key):
    model = oracles.make_linear_classifier(DIGIT, 0.6 * (DIGIT**2).sum())
    threat = Threat(path=FADE_PATH)
    result = certify(model, DIGIT[None], key=key, threat=threat, smoothing=PIXEL_NOISE)
    assert 0.35 < result.radius[0] <= 0.4
    np.testing.assert_allclose(result.interval[0], 1 + result.radius[0] * np.array([-1, 1]))


def test_length_is_measured_again_after_captured_array_changes():
    state = {"gain": np.ones(DIGIT.shape, np.float32)}
    path = Path(lambda x, t: x * t * state["gain"], lambda x, *_: x * state["gain"], 0, 1)
    first_length = measure_arc(path, DIGIT).length[-1]
    state["gain"] = 2 * state["gain"]
    assert measure_arc(path, DIGIT).length[-1] == pytest.approx(2 * first_length)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"speed": lambda image, *_: 0.9 * image}, "too low, or the path jumps"),
        ({"transform": lambda image, t: image * t + (t > 0.7)}, "too low, or the path jumps"),
        ({"speed": lambda *_: 1.0, "low": 0.995, "high": 1.005}, "too low"),
        ({"speed": lambda image, *_: image / 0}, "not finite"),
        ({"speed": lambda image, *_: image[0]}, "one number or have the image's shape"),
        ({"transform": lambda image, t: image[1:]}, "must keep the shape"),
        ({"identity": 0}, "identity"),
        ({"speed": 3.0}, "transform"),
    ],
)
def test_length_raises_input_error_for_invalid_path(changes, message):
    with pytest.raises(InputError, match=message):
        measure_arc(dataclasses.replace(FADE_PATH, **changes), DIGIT)


@pytest.mark.parametrize(
    ("transform", "operation", "rejecting_profiles"),
    [
        (lambda x, t: x / t, "div", {"tpu"}),
        (lambda x, t: x**t, "pow", {"tpu"}),
        (lambda x, t: x * t**-2, "integer_pow", {"tpu"}),
        (lambda x, t: jax.lax.cond(t > 1, jnp.exp, jnp.log, x), "exp, log", {"tpu"}),
        (lambda x, t: jax.nn.sigmoid(x * t), "logistic", {"tpu"}),
        (lambda x, t: jnp.dot(x, t[None, None], precision="default"), "dot", {"gpu", "tpu"}),
        (lambda x, t: x.astype("bfloat16") * t, "bfloat16", {"cpu", "gpu", "tpu"}),
        (lambda x, t: jnp.clip(x @ t[None, None], 0, 1) ** 2 * jnp.sin(t), "", set()),
        (lambda x, t: jnp.roll(x, 1, 0)[jnp.arange(10) // 2] * compute_exp(t), "", set()),
    ],
)
def test_default_rounding_rejects_inaccurate_operations(transform, operation, rejecting_profiles):
    path = dataclasses.replace(FADE_PATH, transform=transform)
    for profile in ("cpu", "gpu", "tpu"):
        with use_profile(profile):
            if profile in rejecting_profiles:
                with pytest.raises(InputError, match=rf"uses {operation}.*rounding=\)"):
                    CustomArcLengthBound(path, DIGIT.shape)
            else:
                CustomArcLengthBound(path, DIGIT.shape)


def test_length_covers_error_of_speed_on_tpu():
    def compute_speed(image, *_):  # The exact speed, with a TPU's largest error.
        return image / (1 + 7.5e-4)

    with use_profile("tpu"):
        arc = measure_arc(dataclasses.replace(FADE_PATH, speed=compute_speed), DIGIT)
    assert 1 <= arc.length[-1] / (1.3 * np.linalg.norm(DIGIT)) < 1.011
