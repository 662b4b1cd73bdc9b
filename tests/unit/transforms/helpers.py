"""Parameter sets for the transforms, and compiled functions that several test modules share."""

import functools

import jax
import numpy as np

from jaxrobust import transforms
from tests.reference.photographs import load_photographs

FILTER_SHAPE = (32, 32, 3)
DENOISER_SHAPE = (14, 17, 3)

# By registry name: the function with its static bounds, two values of each parameter, and the
# maximum error against scikit-image.
FILTERS = {
    "equalise": (transforms.equalise_histogram, {"bins": [51, 255]}, 1e-5),
    "clahe": (
        functools.partial(transforms.clahe, tile_range=(3, 9)),
        {
            "tile_height": [[3, 4, 5], [9, 8, 3]],
            "tile_width": [[5, 3, 4], [7, 9, 9]],
            "clip_limit": [[0.02, 0.02, 0.02], [0.1, 0.0, 0.3]],
            "per_channel": [False, True],
        },
        3e-4,
    ),
    "stretch": (
        transforms.stretch_contrast,
        {"low": [[0.0, 2, 30]] * 2, "high": [[100.0, 97, 60]] * 2, "per_channel": [False, True]},
        1e-5,
    ),
    "blur": (
        functools.partial(transforms.gaussian_blur, max_sigma=3),
        {"sigma": [[0.0, 1, 3], [2, 0.4, 0.1]]},
        1e-6,
    ),
    "median": (
        functools.partial(transforms.median_filter, max_radius=5),
        {"radius": [[0, 2, 5], [3, 4, 1]]},
        1e-6,
    ),
    "mean": (
        functools.partial(transforms.mean_filter, max_radius=3),
        {"radius": [[1, 2, 3], [2, 0, 2]]},
        1e-6,
    ),
    "bilateral": (
        functools.partial(transforms.bilateral_filter, max_radius=20),
        {"radius": [[20, 2, 9], [4, 4, 4]], "above": [[5, 20, 9]] * 2, "below": [[20, 5, 9]] * 2},
        1e-6,
    ),
}
# The same with three values of each parameter, for the iterative and adaptive transforms.
DENOISERS = {
    "seam_carving": (transforms.carve_seams, {"columns": [3, 0, 15], "rows": [2, 5, 12]}, 1e-5),
    "total_variation": (
        transforms.total_variation,
        {"weight": [0.1, 0.25, 0.02], "per_channel": [True, False, False]},
        1e-5,
    ),
    "wavelet": (
        transforms.shrink_wavelets,
        {
            "wavelet": [0, 1, 2],
            "soft": [True, False, True],
            "ycbcr": [False, True, True],
            "spin": [True, False, True],
        },
        1e-5,
    ),
    "nonlocal_means": (
        functools.partial(transforms.nonlocal_means, max_patch=7, max_reach=3),
        {
            "strength": [1.1, 0.9, 1.0],
            "patch": [3, 4, 7],
            "reach": [3, 1, 2],
            "joint": [True, False, False],
        },
        5e-3,
    ),
}
CASES = FILTERS | DENOISERS

# Python numbers and lists, with one number for all channels where that is allowed.
PYTHON_CASES = {
    "precision": (transforms.reduce_precision, {"levels": 9}),
    "jpeg": (transforms.jpeg, {"quality": 30}),
    "swirl": (transforms.swirl, {"strength": 1.5, "radius": 20, "centre": (2, 1)}),
    "fft": (transforms.perturb_spectrum, {"keep": 0.3, "gains": 0.9}),
    "zoom": (transforms.zoom, {"margins": [0, 0, 0, 0]}),
    "hsv": (transforms.shift_hsv, {"offsets": [0.1, 0.2, -0.1]}),
    "xyz": (transforms.shift_xyz, {"offsets": 0.02}),
    "lab": (transforms.shift_lab, {"offsets": [5, -2, 2]}),
    "yuv": (transforms.shift_yuv, {"offsets": 0.02}),
    "grey_mix": (transforms.grey_mix, {"weights": [0.2, 0.3, 0.5]}),
    "partial_grey": (transforms.partial_grey, {"weights": [0.2, 0.3, 0.5], "keep": 0.4}),
    "two_thirds_grey": (transforms.two_thirds_grey, {"channel": 1, "weights": [0.3, 0.7]}),
    "one_channel_grey": (
        transforms.one_channel_grey,
        {"channel": 2, "weights": [0.3, 0.7], "share": 0.6},
    ),
}

# For programs that run once, whose cost is all compilation.
jit_unoptimized = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def get_parameter_batch(name):
    """Returns each parameter of `CASES[name]` with a batch axis."""
    return {key: np.array(values) for key, values in CASES[name][1].items()}


def list_parameter_sets(name):
    """Returns the rows of `get_parameter_batch`, with scalars as Python numbers."""
    columns = CASES[name][1]
    return [
        {
            key: np.array(x) if isinstance(x, list) else x
            for key, x in zip(columns, row, strict=True)
        }
        for row in zip(*columns.values(), strict=True)
    ]


def load_8_bit_images():
    """Returns two images whose values lie on bin edges, the second with only six levels."""
    images = np.float32(np.round(255 * load_photographs(FILTER_SHAPE)) / 255)
    return np.stack([images[0], np.round(5 * images[2]) / 5])


def make_value_and_vjp(function):
    """Returns a function of `(image, cotangent, **parameters)`."""

    def compute_value_and_vjp(image, cotangent, **parameters):
        value, vjp = jax.vjp(lambda x: function(x, **parameters), image)
        return value, vjp(cotangent)[0]

    return compute_value_and_vjp


def compute_vjp(function, image, cotangent):
    """Returns the product of `cotangent` and the Jacobian of `function` at `image`."""
    compute_value_and_vjp = make_value_and_vjp(function)
    return jax.jit(lambda *x: compute_value_and_vjp(*x)[1])(
        np.float32(image), np.float32(cotangent)
    )


@functools.cache
def compile_filter(name):
    """Returns a function of `(image, **parameters)`."""
    return jax.jit(FILTERS[name][0])


@functools.cache
def compile_denoiser(name):
    """Returns a function of `(image, cotangent, **parameters)`, for the value and the VJP."""
    return jax.jit(make_value_and_vjp(DENOISERS[name][0]))
