import jax
import numpy as np
import pytest

from jaxrobust import InputError, transforms

IMAGE = np.zeros((8, 8, 3), np.float32)


@pytest.mark.parametrize(
    ("function", "bound_name"),
    [
        (transforms.gaussian_blur, "max_sigma"),
        (transforms.median_filter, "max_radius"),
        (lambda image, size: transforms.clahe(image, 4, size, 0.01, True), "tile_range"),
        (lambda image, radius: transforms.nonlocal_means(image, 1.0, 5, radius, True), "max_reach"),
    ],
)
def test_transform_names_missing_bound_for_traced_parameter(function, bound_name):
    with pytest.raises(InputError, match=f"{bound_name} is required"):
        jax.eval_shape(function, IMAGE, 3)


def test_transform_rejects_parameter_above_its_bound():
    with pytest.raises(InputError, match="max_bins=256 is less than"):
        transforms.equalise_histogram(IMAGE, 257)


def test_transform_rejects_negative_size():
    with pytest.raises(InputError, match="max_reach and its parameter cannot be negative"):
        transforms.nonlocal_means(IMAGE, 1.0, 3, -20, True)
