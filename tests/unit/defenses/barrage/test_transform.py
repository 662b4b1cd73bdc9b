"""Custom transforms: their validation, and the values that they capture."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrobust import InputError, Transform
from tests.unit.defenses.helpers import (
    IMAGE_SHAPE,
    compute_outputs_and_gradients,
    make_batch,
    make_mock_barrage,
)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "two words", "device": jnp.square}, "identifier"),
        ({"name": "fog"}, "device= or host="),
        ({"name": "fog", "device": jnp.square, "draw": {}}, "draw="),
        ({"name": "fog", "host": np.square, "search": jnp.mean}, "requires device="),
    ],
)
def test_transform_raises_input_error_for_invalid_option(options, message):
    with pytest.raises(InputError, match=message):
        Transform(**options)


def test_on_host_raises_input_error_for_output_scaled_to_255():
    with pytest.raises(InputError, match="Divide its result by 255"):
        Transform("bytes", host=lambda image: 255 * image).on_host(np.ones(IMAGE_SHAPE), {})


def test_barrage_raises_input_error_if_transform_changes_shape():
    with pytest.raises(InputError, match=r"shape \(3, 5, 3\)"):
        make_mock_barrage(1, Transform("crop", lambda image: image[1:]))(*make_batch())


def test_exact_gradient_raises_input_error_without_device_implementation():
    barrage = make_mock_barrage(1, Transform("opaque", host=np.square))
    with pytest.raises(InputError, match="no exact gradient"):
        jax.eval_shape(compute_outputs_and_gradients, barrage, *make_batch())


@pytest.mark.parametrize("capturing_function", ["device", "sampler"])
def test_barrage_uses_new_value_captured_by_transform(capturing_function, key):
    state = {}
    transform = {
        "device": Transform("gain", lambda image: state["gain"] * image),
        "sampler": Transform("gain", lambda image, gain: gain * image, lambda *_: dict(state)),
    }[capturing_function]
    images = np.full((1, *IMAGE_SHAPE), 0.5, np.float32)
    for gain in (0.9, 0.1):
        state["gain"] = gain
        outputs = make_mock_barrage(1, transform)(key, images)
        np.testing.assert_allclose(outputs, gain * images, 1e-6)
