"""Every built-in transform against its library, at the parameters that the barrage samples."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrobust import Barrage
from jaxrobust.defenses.barrage.host_callbacks import convert_keys_to_bits
from jaxrobust.defenses.barrage.registry import get_builtin_transforms
from jaxrobust.runtime.backend import use_profile
from tests.reference import skimage_barrage
from tests.reference.photographs import load_photographs

TRANSFORMS = {transform.name: transform for transform in get_builtin_transforms()}
SMALL_SHAPE = (32, 32, 3)
LARGE_SHAPE = (224, 224, 3)
NONSQUARE_SHAPE = (45, 70, 1)

# The limits of the maximum error and of the mean error. Rounding to levels or bins lets a few
# pixels differ by more than float32 would explain.
TOLERANCES = dict.fromkeys(TRANSFORMS, (1e-4, 1e-5)) | {
    "jpeg": (1, 0.75 / 255),
    "clahe": (3e-4, 3e-5),
    "wavelet": (5e-3, 1e-5),
    "median": (1e-6, 1e-6),
    "mean": (1e-6, 1e-6),
    "bilateral": (1e-6, 1e-6),
    "nonlocal_means": (5e-3, 1e-4),
}
# Two of so many seams can nearly tie, and then even the library's choice depends on its precision.
LARGE_SHAPE_TOLERANCES = TOLERANCES | {"jpeg": (1, 0.25 / 255), "seam_carving": (1, 1e-5)}
# The others have the true derivative, apart from kinks and the choices that it holds constant.
APPROXIMATE_GRADIENTS = {"precision", "jpeg", "noise", "equalise", "clahe", "median", "mean"}
APPROXIMATE_GRADIENTS |= {"bilateral", "wavelet", "nonlocal_means"}


@functools.cache
def jit_transform(name, image_shape):
    transform = TRANSFORMS[name]

    def run_both_passes(key, image, cotangent):
        parameters = transform.parameters(key, image_shape)
        output, pull_back = jax.vjp(lambda x: transform.on_device(x, parameters), image)
        gradient = pull_back(cotangent)[0] if image_shape == SMALL_SHAPE else None
        return convert_keys_to_bits(parameters), output, gradient

    return jax.jit(run_both_passes)


def apply_transform(name, seed, image, cotangent=None):
    """Returns the sampled parameters, the output and, for SMALL_SHAPE, the gradient."""
    if cotangent is None:
        cotangent = np.ones_like(image)
    return jax.device_get(jit_transform(name, image.shape)(jax.random.key(seed), image, cotangent))


@pytest.mark.parametrize("shape", [SMALL_SHAPE, LARGE_SHAPE, NONSQUARE_SHAPE], ids=str)
@pytest.mark.parametrize("name", sorted(set(TRANSFORMS) - {"noise"}))
@pytest.mark.numerical
def test_transform_matches_library(name, shape):
    images = load_photographs((*shape[:2], 3) if TRANSFORMS[name].needs_colour else shape)
    errors = []
    for seed in range(4 if shape == LARGE_SHAPE else 24):
        image = images[seed % 4]
        parameters, output, _ = apply_transform(name, seed, image)
        errors.append(abs(output - skimage_barrage.apply_transform(name, image, parameters)))
    tolerances = LARGE_SHAPE_TOLERANCES if shape == LARGE_SHAPE else TOLERANCES
    max_tolerance, mean_tolerance = tolerances[name]
    assert np.max(errors) <= max_tolerance
    assert np.mean(errors) <= mean_tolerance


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.numerical
def test_transform_has_valid_output_and_finite_gradient_for_degenerate_images(name, rng):
    photograph = load_photographs(SMALL_SHAPE)[0]
    grey_image = photograph.mean(2, keepdims=True).repeat(3, 2)
    impulse = np.zeros(SMALL_SHAPE)
    impulse[9, 9] = 1
    images = [
        *(np.broadcast_to(color, SMALL_SHAPE) for color in (0, 1, 0.5, (1, 0, 0), (0.2, 0.7, 0.4))),
        apply_transform("grey_mix", 0, photograph)[1],
        grey_image,
        grey_image + 1e-7 * rng.random(SMALL_SHAPE),
        impulse,
        rng.random(SMALL_SHAPE) < 0.5,
        1e-20 * grey_image,
    ]
    for image in images:
        for seed in range(6):
            cotangent = rng.uniform(-1, 1, SMALL_SHAPE).astype(np.float32)
            _, output, gradient = apply_transform(name, seed, np.float32(image), cotangent)
            assert 0 <= output.min() <= output.max() <= 1
            assert np.isfinite(gradient).all()


@pytest.mark.parametrize("name", ["equalise", "clahe", "stretch"])
@pytest.mark.numerical
def test_contrast_transform_is_identity_for_nearly_constant_image(name, rng):
    image = np.float32(0.6 + 2e-5 * rng.random(SMALL_SHAPE))
    parameters, output, gradient = apply_transform(name, 0, image)
    np.testing.assert_allclose(gradient, 1)
    np.testing.assert_array_equal(output, image)
    if TRANSFORMS[name].host:
        np.testing.assert_array_equal(TRANSFORMS[name].on_host(image, parameters), image)


@pytest.mark.parametrize("name", sorted(set(TRANSFORMS) - APPROXIMATE_GRADIENTS))
@pytest.mark.numerical
def test_gradient_matches_finite_differences(name, rng):
    errors = []
    for seed in range(12):
        image = 0.1 + 0.8 * load_photographs(SMALL_SHAPE)[seed % 4]
        direction = rng.normal(size=SMALL_SHAPE).astype(np.float32)
        step = 2e-5 * direction
        upper, lower = (apply_transform(name, seed, image + x)[1] for x in (step, -step))
        derivative = (upper - lower) / 4e-5
        # With the derivative as the cotangent, the inner product cannot vanish by chance.
        actual = np.vdot(apply_transform(name, seed, image, derivative)[2], direction)
        errors.append(abs(actual / np.vdot(derivative, derivative) - 1))
    assert np.median(errors) < 0.02


@pytest.mark.parametrize(
    ("profile", "shape", "options"),
    [
        ("cpu", (1, 1, 3), {}),
        ("gpu", (1, 1, 3), {}),
        ("cpu", (2, 5, 1), {"tile_size": 2, "backend": "host"}),
        ("gpu", (7, 3, 3), {"tile_size": 2}),
        ("cpu", (600, 500, 3), {"scale_filters": False}),
        ("gpu", (600, 500, 3), {"scale_filters": False}),
    ],
    ids=str,
)
def test_barrage_gradient_traces_under_shard_map_for_extreme_shapes(profile, shape, options, key):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "batch")
    batch_spec = jax.P("batch")
    compute_gradient = jax.grad(lambda images, keys: Barrage(**options)(keys, images).sum())
    sharded = jax.shard_map(compute_gradient, mesh=mesh, in_specs=batch_spec, out_specs=batch_spec)
    images = jax.ShapeDtypeStruct((4, *shape), jnp.float32)
    with use_profile(profile):
        assert jax.eval_shape(sharded, images, jax.random.split(key, 4)).shape == images.shape


def test_tpu_profile_matches_host_backend(key):
    keys = jax.random.split(key, 400)
    images = load_photographs((24, 20, 3))[np.arange(400) % 4]
    with use_profile("tpu"):
        actual = Barrage(1)(keys, images)
    with use_profile("cpu"):
        errors = abs(np.asarray(actual - Barrage(1, backend="host")(keys, images)))
    transform_indices = np.asarray(Barrage(1).chains(keys))[:, 0]
    for index, name in enumerate(TRANSFORMS):
        assert errors[transform_indices == index].mean() <= 3 * TOLERANCES[name][1], name


def test_gpu_profile_matches_outputs_and_gradients_of_cpu_profile(key, rng):
    keys = jax.random.split(key, 400)
    images = load_photographs((40, 36, 3))[np.arange(400) % 4]
    cotangents = rng.normal(size=images.shape).astype(np.float32)

    @jax.jit
    def run_both_passes(barrage, keys, images, cotangents):
        outputs, pull_back = jax.vjp(lambda images: barrage(keys, images), images)
        return outputs.reshape(len(keys), -1), pull_back(cotangents)[0].reshape(len(keys), -1)

    def compare_profiles(barrage):
        """Returns each image's mean error of the output, and relative error of the gradient."""
        results = []
        for profile in ("cpu", "gpu"):
            with use_profile(profile):
                results.append(jax.device_get(run_both_passes(barrage, keys, images, cotangents)))
        (outputs, gradients), (gpu_outputs, gpu_gradients) = results
        gradient_errors = np.linalg.norm(gpu_gradients - gradients, axis=1)
        gradient_norms = np.linalg.norm(gradients, axis=1)
        return abs(gpu_outputs - outputs).mean(1), gradient_errors / gradient_norms

    output_errors, gradient_errors = compare_profiles(Barrage(1))
    transform_indices = np.asarray(Barrage(1).chains(keys))[:, 0]
    for index, name in enumerate(TRANSFORMS):
        assert output_errors[transform_indices == index].mean() <= TOLERANCES[name][1], name
        assert gradient_errors[transform_indices == index].max() < 1e-4, name
    # In a few chains, a transform that rounds magnifies an earlier difference in the last bit.
    assert np.quantile(compare_profiles(Barrage(5)), 0.9, axis=1).max() < 1e-5
