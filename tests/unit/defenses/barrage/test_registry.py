"""What stored runs and trained surrogates require of the built-in transforms.

tests/integration/defenses/test_registry.py compares each transform with its library.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrobust import InputError, transforms
from jaxrobust.defenses.barrage.parameter_samplers import RandomBlock
from jaxrobust.defenses.barrage.registry import get_builtin_transforms

# In registry order: the name, the group and the sorted parameter names.
FROZEN_REGISTRY = [
    ("precision", "precision", "levels"),
    ("jpeg", "jpeg", "quality"),
    ("swirl", "swirl", "centre radius strength"),
    ("noise", "noise", "key kind"),
    ("fft", "fft", "gains keep"),
    ("zoom", "resize", "margins"),
    ("seam_carving", "resize", "columns rows"),
    ("hsv", "colour_space", "offsets"),
    ("xyz", "colour_space", "offsets"),
    ("lab", "colour_space", "offsets"),
    ("yuv", "colour_space", "offsets"),
    ("equalise", "contrast", "bins"),
    ("clahe", "contrast", "clip_limit per_channel tile_height tile_width"),
    ("stretch", "contrast", "high low per_channel"),
    ("grey_mix", "grey", "weights"),
    ("partial_grey", "grey", "keep weights"),
    ("two_thirds_grey", "grey", "channel weights"),
    ("one_channel_grey", "grey", "channel share weights"),
    ("blur", "denoise", "sigma"),
    ("median", "denoise", "radius"),
    ("mean", "denoise", "radius"),
    ("bilateral", "denoise", "above below radius"),
    ("total_variation", "denoise", "per_channel weight"),
    ("wavelet", "denoise", "soft spin wavelet ycbcr"),
    ("nonlocal_means", "denoise", "joint patch reach strength"),
]
TRANSFORMS = {transform.name: transform for transform in get_builtin_transforms()}


def test_registry_keeps_order_groups_and_parameter_names(key):
    def describe_transform(transform):
        parameters = jax.eval_shape(lambda key: transform.parameters(key, (8, 8, 3)), key)
        return transform.name, transform.group, " ".join(sorted(parameters))

    assert [describe_transform(transform) for transform in TRANSFORMS.values()] == FROZEN_REGISTRY


@pytest.mark.parametrize(("scale_filters", "expected_radius"), [(True, 1), (False, 5)])
def test_filter_radius_scales_with_image_only_if_scale_filters(scale_filters, expected_radius, key):
    (median,) = (x for x in get_builtin_transforms(scale_filters) if x.name == "median")
    sample_parameters = jax.jit(lambda block: median.parameters(block, (32, 48, 3)))
    parameters = sample_parameters(RandomBlock(np.full(12, 0.99, np.float32), key))
    np.testing.assert_array_equal(parameters["radius"], expected_radius)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_builtin_transform_raises_input_error_for_batch(name, key):
    transform = TRANSFORMS[name]

    def apply_transform(images):
        return transform.device(images, **transform.parameters(key, (8, 8, 3)))

    with pytest.raises(InputError, match="one HWC image"):
        jax.eval_shape(apply_transform, jax.ShapeDtypeStruct((2, 8, 8, 3), jnp.uint8))


def test_builtin_transform_converts_uint8_image(rng):
    image = rng.integers(0, 256, (8, 8, 3), np.uint8)
    grey_image = transforms.grey_mix(image, [0, 1, 0])
    np.testing.assert_allclose(grey_image[..., 0], image[..., 1] / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("apply_transform", "message"),
    [
        (lambda image: transforms.jpeg(image, 0.75), "quality"),
        (lambda image: transforms.add_noise(image, 6, jax.random.key(0)), "kind"),
        (lambda image: transforms.shrink_wavelets(image, "db2", True, True, True), "wavelet"),
        (lambda image: transforms.median_filter(image, 3, max_radius=2), "max_radius"),
        (lambda image: transforms.shift_lab(image[..., :1], 0), "3 channels"),
    ],
)
def test_builtin_transform_raises_input_error_for_invalid_argument(apply_transform, message):
    with pytest.raises(InputError, match=message):
        apply_transform(np.zeros((8, 8, 3), np.uint8))
