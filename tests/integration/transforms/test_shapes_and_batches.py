"""The transforms under `vmap`, and on unusual shapes. Each case needs a separate compilation."""

import jax
import numpy as np
import pytest

from jaxrobust.defenses.barrage.registry import get_builtin_transforms
from tests.reference.photographs import load_photographs
from tests.reference.skimage_barrage import apply_transform
from tests.unit.transforms.helpers import (
    DENOISER_SHAPE,
    DENOISERS,
    FILTERS,
    PYTHON_CASES,
    compile_denoiser,
    get_parameter_batch,
    jit_unoptimized,
    list_parameter_sets,
    load_8_bit_images,
    make_value_and_vjp,
)

pytestmark = pytest.mark.numerical


@pytest.mark.parametrize("name", PYTHON_CASES)
def test_transform_matches_scikit_image_with_python_parameters_under_x64(name):
    function, parameters = PYTHON_CASES[name]
    shapes = [(13, 19, 3)]
    if name in ("jpeg", "swirl", "fft", "zoom"):
        shapes.append((1, 3, 3))
    for shape in shapes:
        image = load_photographs(shape)[1]
        with jax.enable_x64():
            actual = jax.jit(lambda x: function(x, **parameters))(image)
        assert actual.dtype == np.float32
        error = abs(np.clip(actual, 0, 1) - apply_transform(name, image, parameters))
        assert error.mean() < (1 / 255 if name == "jpeg" else 1e-5)


@pytest.mark.parametrize("name", DENOISERS)
def test_denoiser_matches_scikit_image_on_single_row_with_python_parameters(name):
    row = load_photographs(DENOISER_SHAPE)[1][:1, :9, :1]
    parameters = list_parameter_sets(name)[0]
    actual = jit_unoptimized(lambda x: DENOISERS[name][0](x, **parameters))(row)
    if name == "seam_carving":
        parameters["rows"] = 0  # The transform limits the count itself, and the oracle does not.
    np.testing.assert_allclose(actual, apply_transform(name, row, parameters), atol=1e-5)


@pytest.mark.parametrize("name", FILTERS)
def test_filter_matches_scikit_image_on_8_bit_images_under_vmap(name):
    function, _, tolerance = FILTERS[name]
    images = load_8_bit_images()
    actual = jax.jit(jax.vmap(function))(images, **get_parameter_batch(name))
    pairs = zip(images, list_parameter_sets(name), strict=True)
    expected = [apply_transform(name, image, parameters) for image, parameters in pairs]
    np.testing.assert_allclose(np.clip(actual, 0, 1), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", DENOISERS)
def test_denoiser_vmap_equals_float32_loop_under_x64(name, rng):
    images = load_photographs(DENOISER_SHAPE)[:3]
    cotangent = rng.normal(size=DENOISER_SHAPE).astype("f4")
    with jax.enable_x64():
        batched = jit_unoptimized(jax.vmap(make_value_and_vjp(DENOISERS[name][0]), (0, None)))
        values, gradients = jax.device_get(batched(images, cotangent, **get_parameter_batch(name)))
    assert values.dtype == gradients.dtype == np.float32
    for index, parameters in enumerate(list_parameter_sets(name)):
        value, gradient = compile_denoiser(name)(images[index], cotangent, **parameters)
        np.testing.assert_allclose(values[index], value, atol=1e-5)
        np.testing.assert_allclose(gradients[index], gradient, atol=1e-3)


@pytest.mark.parametrize("name", ["noise", "swirl"])
def test_sampled_transform_vmap_equals_loop_under_x64(name):
    (transform,) = (x for x in get_builtin_transforms() if x.name == name)
    images = load_photographs((9, 12, 3))[np.arange(12) % 4]

    def transform_image(key, image):
        return transform.device(image, **transform.parameters(key, image.shape))

    with jax.enable_x64():
        keys = jax.random.split(jax.random.key(0), len(images))
        actual = jax.jit(jax.vmap(transform_image))(keys, images)
        expected = np.stack(list(map(jax.jit(transform_image), keys, images, strict=True)))
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, atol=1e-5)
