"""The transforms under the accelerators' profiles, against the CPU's reference implementations."""

import functools

import jax
import numpy as np
import pytest

from jaxrobust import transforms
from jaxrobust.ops import distinct, histogram, selection
from jaxrobust.ops.pallas import total_variation, verification
from jaxrobust.runtime.backend import use_profile
from jaxrobust.transforms import nl_means, rank_filters, seam_carving, tv_denoising
from tests.reference.photographs import load_photographs
from tests.reference.skimage_barrage import apply_transform

pytestmark = pytest.mark.numerical

# A function with its static bounds, an image shape, and tuples of traced parameters.
CASES = {
    "total_variation": (
        transforms.total_variation,
        (14, 17, 3),
        [(0.1, True), (0.6, False), (0.02, False)],
    ),
    "total_variation_row": (transforms.total_variation, (1, 9, 1), [(0.1, True)]),
    "nonlocal_means": (
        functools.partial(transforms.nonlocal_means, max_patch=7, max_reach=3),
        (14, 31, 3),
        [
            *[(1.1, 3, 3, True), (0.9, 4, 1, False), (1.0, 7, 2, False), (1.1, 7, 3, True)],
            *[(1.0, 3, -20, True), (1.0, 1, 1, True), (1.0, 3, 1, True)],  # Two are out of range.
        ],
    ),
    "nonlocal_means_many_shifts": (
        functools.partial(transforms.nonlocal_means, max_patch=5, max_reach=4),
        (14, 17, 3),
        [(1.1, 3, 4, True), (0.9, 5, 2, False)],
    ),
    "median": (functools.partial(transforms.median_filter, max_radius=3), (9, 20, 3), [(1,), (3,)]),
}


def load_image(name):
    return load_photographs(CASES[name][1])[1]


@functools.cache
def compute_values_and_gradients(name, profile):
    """Returns the results for each of a case's parameter tuples: under `vmap` for the kernels."""
    function, shape, parameter_rows = CASES[name]
    cotangent = np.random.default_rng(0).normal(size=shape).astype("f4")

    def compute_value_and_vjp(parameters):
        value, vjp = jax.vjp(lambda x: function(x, *parameters), load_image(name))
        return value, vjp(cotangent)[0]

    columns = [np.array(column) for column in zip(*parameter_rows, strict=True)]
    with use_profile(profile):
        if profile == "gpu":
            return jax.device_get(jax.jit(jax.vmap(compute_value_and_vjp))(columns))
        return jax.device_get(jax.jit(lambda x: jax.lax.map(compute_value_and_vjp, x))(columns))


@pytest.mark.parametrize(
    ("name", "profile", "gradient_tolerance"),
    [
        ("total_variation", "gpu", 2e-4),
        ("total_variation_row", "gpu", 2e-4),
        ("nonlocal_means", "gpu", 2e-4),
        ("median", "gpu", 2e-4),
        ("nonlocal_means_many_shifts", "tpu", 1e-5),
    ],
)
def test_transform_has_value_and_gradient_of_cpu_profile(name, profile, gradient_tolerance):
    expected_values, expected_gradients = compute_values_and_gradients(name, "cpu")
    values, gradients = compute_values_and_gradients(name, profile)
    assert abs(expected_values - load_image(name)).max() > 1e-3
    np.testing.assert_allclose(values, expected_values, atol=1e-5)
    np.testing.assert_allclose(gradients, expected_gradients, atol=gradient_tolerance)


def test_nonlocal_means_kernel_clips_traced_sizes_that_are_out_of_range():
    values, _ = compute_values_and_gradients("nonlocal_means", "gpu")
    *_, with_negative_radius, with_patch_size_1, with_patch_size_3 = values
    np.testing.assert_array_equal(with_negative_radius, load_image("nonlocal_means"))
    np.testing.assert_array_equal(with_patch_size_1, with_patch_size_3)


def test_total_variation_kernel_recomputes_iterations_beyond_its_history(monkeypatch):
    monkeypatch.setattr(total_variation, "_HISTORY_LENGTH", 3)
    actual = compute_values_and_gradients.__wrapped__("total_variation", "gpu")
    expected = compute_values_and_gradients("total_variation", "cpu")
    np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize("tile_size", [3, 20])
def test_clahe_matches_scikit_image_under_gpu_profile(tile_size):
    image = load_photographs((45, 50, 1))[0]
    parameters = {
        "tile_height": np.array([tile_size]),
        "tile_width": np.array([tile_size]),
        "clip_limit": np.array([0.02]),
        "per_channel": True,
    }
    with use_profile("gpu"):
        actual = jax.jit(lambda x: transforms.clahe(x, **parameters))(image)
    np.testing.assert_allclose(actual, apply_transform("clahe", image, parameters), atol=3e-4)


@pytest.mark.parametrize(
    ("module", "shape", "bounds"),
    [
        (distinct, (1,), ()),
        (distinct, (224 * 224,), ()),
        (selection, (224 * 224,), ()),
        (nl_means, (32, 32, 3), (1, 2)),
        (rank_filters, (32, 32, 1), (3,)),
        (seam_carving, (224, 224, 1), ()),
        (histogram, (20, 256), ()),
        (tv_denoising, (224, 224, 3), ()),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_first_use_check_accepts_each_kernel(module, shape, bounds):
    assert verification.matches_reference(module._KERNEL, shape, *bounds)
