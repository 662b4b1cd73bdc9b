"""Images with ties, black regions or no variation, which the registry's photographs lack."""

import numpy as np
import pytest

from tests.reference.skimage_barrage import apply_transform
from tests.unit.transforms.helpers import (
    DENOISER_SHAPE,
    DENOISERS,
    FILTER_SHAPE,
    FILTERS,
    compile_denoiser,
    compile_filter,
    list_parameter_sets,
    load_8_bit_images,
)

pytestmark = pytest.mark.numerical

CONTRAST_NAMES = ["equalise", "clahe", "stretch"]


@pytest.mark.parametrize("name", FILTERS)
def test_filter_matches_scikit_image_on_8_bit_images(name):
    for image, parameters in zip(load_8_bit_images(), list_parameter_sets(name), strict=True):
        actual = np.clip(compile_filter(name)(image, **parameters), 0, 1)
        expected = apply_transform(name, image, parameters)
        np.testing.assert_allclose(actual, expected, atol=FILTERS[name][2], rtol=0)


@pytest.mark.parametrize("name", CONTRAST_NAMES)
def test_contrast_transform_keeps_constant_plane_per_channel(name):
    image = load_8_bit_images()[0]
    image[..., 0] = 0.3
    actual = compile_filter(name)(image, **list_parameter_sets(name)[1])
    np.testing.assert_array_equal(np.asarray(actual)[..., 0], image[..., 0])


@pytest.mark.parametrize("name", CONTRAST_NAMES)
def test_contrast_transform_keeps_constant_image(name):
    image = np.full(FILTER_SHAPE, 0.7, np.float32)
    actual = compile_filter(name)(image, **list_parameter_sets(name)[0])
    np.testing.assert_array_equal(actual, image)


@pytest.mark.parametrize("name", DENOISERS)
def test_denoiser_matches_scikit_image_with_black_border(name, photograph, cotangent):
    image = np.pad(photograph[3:-3, 5:-3], ((3, 3), (5, 3), (0, 0)))
    for parameters in list_parameter_sets(name):
        actual = np.clip(compile_denoiser(name)(image, cotangent, **parameters)[0], 0, 1)
        expected = apply_transform(name, image, parameters)
        np.testing.assert_allclose(actual, expected, atol=DENOISERS[name][2])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["total_variation", "wavelet", "nonlocal_means"])
def test_denoiser_is_identity_on_images_without_noise(name, rng, cotangent):
    for parameters in list_parameter_sets(name):
        pixels = [0, 1, 0.3]
        if parameters.get("per_channel", True):  # Else total variation smooths across channels.
            pixels.append((0.2, 0.7, 0))
        if name != "total_variation":
            pixels.append(rng.random((DENOISER_SHAPE[0], 1, 3)))  # Stripes have no diagonal detail.
        for values in pixels:
            image = np.broadcast_to(np.float32(values), DENOISER_SHAPE)
            result, gradient = compile_denoiser(name)(image, cotangent, **parameters)
            np.testing.assert_array_equal(result, image)
            np.testing.assert_array_equal(gradient, cotangent)
            np.testing.assert_allclose(apply_transform(name, image, parameters), image, atol=1e-7)
