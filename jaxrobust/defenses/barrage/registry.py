"""BaRT's 25 transforms in their 10 groups (Raff, Sylvester, Forsyth and McLean, CVPR 2019)."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrobust import transforms
from jaxrobust.defenses.barrage import parameter_samplers as samplers
from jaxrobust.defenses.barrage.transform import Parameters, Transform
from jaxrobust.transforms import host
from jaxrobust.transforms.seam_carving import find_seams


@functools.cache
def get_builtin_transforms(scale_filters: bool = True) -> tuple[Transform, ...]:
    """Returns the transforms in the paper's order, on which every chain and stored run depends.

    Args:
        scale_filters: Whether the blur, the rank filters and non-local means scale with the image
            size as the other lengths do. If not, they keep their sizes for 224 px.
    """
    return (
        *_make_ungrouped_transforms(),
        *_make_resize_group(),
        *_make_color_space_group(),
        *_make_contrast_group(),
        *_make_grey_group(),
        *_make_denoise_group(None if scale_filters else samplers.PAPER_IMAGE_SIZE),
    )


def _make_ungrouped_transforms() -> list[Transform]:
    """Returns the five transforms that each form a group of one."""
    return [
        _make_transform(
            "precision", transforms.reduce_precision, samplers.sample_precision_parameters
        ),
        _make_transform(
            "jpeg", transforms.jpeg, samplers.sample_jpeg_parameters, host=host.compress_jpeg
        ),
        _make_transform("swirl", transforms.swirl, samplers.sample_swirl_parameters),
        _make_transform("noise", transforms.add_noise, samplers.sample_noise_parameters),
        _make_transform("fft", transforms.perturb_spectrum, samplers.sample_fft_parameters),
    ]


def _make_resize_group() -> list[Transform]:
    make_transform = functools.partial(_make_transform, group="resize")
    return [
        make_transform("zoom", transforms.zoom, samplers.sample_zoom_parameters),
        make_transform(
            "seam_carving",
            transforms.carve_seams,
            samplers.sample_seam_parameters,
            smooth=False,
            search=find_seams,
        ),
    ]


def _make_color_space_group() -> list[Transform]:
    def make_shift(
        name: str, function: Callable[..., jax.Array], max_offsets: tuple[float, float, float]
    ) -> Transform:
        sample = functools.partial(samplers.sample_offset_parameters, max_offsets=max_offsets)
        return _make_transform(name, function, sample, group="colour_space", needs_colour=True)

    return [
        make_shift("hsv", transforms.shift_hsv, (0.05, 0.25, 0.25)),
        make_shift("xyz", transforms.shift_xyz, (0.05, 0.05, 0.05)),
        make_shift("lab", transforms.shift_lab, (5, 2, 2)),
        make_shift("yuv", transforms.shift_yuv, (0.05, 0.02, 0.02)),
    ]


def _make_contrast_group() -> list[Transform]:
    make_transform = functools.partial(_make_transform, group="contrast")
    return [
        make_transform(
            "equalise",
            transforms.equalise_histogram,
            samplers.sample_histogram_parameters,
            host=host.equalise_histogram,
        ),
        make_transform(
            "clahe",
            transforms.clahe,
            samplers.sample_clahe_parameters,
            samplers.get_clahe_bounds,
            host=host.apply_clahe,
        ),
        make_transform("stretch", transforms.stretch_contrast, samplers.sample_stretch_parameters),
    ]


def _make_grey_group() -> list[Transform]:
    make_transform = functools.partial(_make_transform, group="grey", needs_colour=True)
    return [
        make_transform("grey_mix", transforms.grey_mix, samplers.sample_grey_mix_parameters),
        make_transform(
            "partial_grey", transforms.partial_grey, samplers.sample_partial_grey_parameters
        ),
        make_transform(
            "two_thirds_grey",
            transforms.two_thirds_grey,
            samplers.sample_two_thirds_grey_parameters,
        ),
        make_transform(
            "one_channel_grey",
            transforms.one_channel_grey,
            samplers.sample_one_channel_grey_parameters,
        ),
    ]


def _make_denoise_group(fixed_image_size: int | None) -> list[Transform]:
    make_transform = functools.partial(
        _make_transform, group="denoise", fixed_image_size=fixed_image_size
    )

    def make_rank_filter(
        name: str,
        function: Callable[..., jax.Array],
        host_function: Callable[..., np.ndarray],
        max_radius: int,
    ) -> Transform:
        sample = functools.partial(samplers.sample_radius_parameters, max_radius=max_radius)
        get_bounds = functools.partial(samplers.get_radius_bounds, max_radius=max_radius)
        return make_transform(name, function, sample, get_bounds, host=host_function)

    return [
        make_transform(
            "blur",
            transforms.gaussian_blur,
            samplers.sample_blur_parameters,
            samplers.get_blur_bounds,
        ),
        make_rank_filter(
            "median", transforms.median_filter, host.apply_median_filter, samplers.MAX_MEDIAN_RADIUS
        ),
        make_rank_filter(
            "mean", transforms.mean_filter, host.apply_mean_filter, samplers.MAX_MEAN_RADIUS
        ),
        make_transform(
            "bilateral",
            transforms.bilateral_filter,
            samplers.sample_bilateral_parameters,
            functools.partial(samplers.get_radius_bounds, max_radius=samplers.MAX_BILATERAL_RADIUS),
            host=host.apply_bilateral_filter,
        ),
        make_transform(
            "total_variation",
            transforms.total_variation,
            samplers.sample_total_variation_parameters,
            host=host.denoise_total_variation,
        ),
        make_transform(
            "wavelet",
            transforms.shrink_wavelets,
            samplers.sample_wavelet_parameters,
            host=host.shrink_wavelets,
        ),
        make_transform(
            "nonlocal_means",
            transforms.nonlocal_means,
            samplers.sample_nonlocal_means_parameters,
            samplers.get_nonlocal_means_bounds,
            host=host.denoise_nonlocal_means,
        ),
    ]


def _make_transform(
    name: str,
    function: Callable[..., jax.Array],
    sample_parameters: Callable[[samplers.ParameterSampler], Parameters],
    get_bounds: Callable[[int], Parameters] = lambda image_size: {},
    *,
    fixed_image_size: int | None = None,
    **transform_options: Any,
) -> Transform:
    """Returns a built-in transform.

    Args:
        name: `Transform.name`.
        function: The JAX implementation. It receives the sampled parameters and their bounds.
        sample_parameters: Returns the sampled parameters.
        get_bounds: Returns the static bounds of the sampled lengths for an image size in pixels.
        fixed_image_size: The size to which lengths are scaled. None uses the image's.
        **transform_options: The keyword-only fields of `Transform`.
    """
    sampler = samplers.BuiltInSampler(sample_parameters, fixed_image_size)

    def apply_with_bounds(image: jax.Array, **parameters: Any) -> jax.Array:
        return function(image, **parameters, **get_bounds(sampler.get_image_size(image.shape)))

    return Transform(name, apply_with_bounds, sampler, **transform_options)
