"""The distributions of the parameters of BaRT's transforms.

Each `sample_*_parameters` function takes a `ParameterSampler` and returns the keyword arguments of
one transform. Two things in it are frozen: the order of its calls to the sampler, on which samples
depend, and the keys of its result, whose sorted order is that of a surrogate's inputs.

Lengths are the paper's at 224 px, and are scaled to `image_size`, the smaller of the image's height
and width. Where a sampled length determines array shapes, a `get_*_bounds` function returns its
static bounds for that size.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrobust.defenses.barrage.transform import Parameters
from jaxrobust.interfaces import ImageShape

# All in pixels, at the paper's image size.
PAPER_IMAGE_SIZE = 224
MAX_MEDIAN_RADIUS = 5
MAX_MEAN_RADIUS = 3
MAX_BILATERAL_RADIUS = 20
_MAX_BLUR_SIGMA = 3
_MAX_PATCH_SIZE = 7
_MAX_PATCH_DISTANCE = 11

_UNIFORMS_PER_BLOCK = 12


def scale_length[Length: (int, jax.Array)](length: Length, image_size: int) -> Length:
    """Returns an integer `length` at 224 px scaled to `image_size`, rounded, and at least 1."""
    rounded = (2 * length * image_size + PAPER_IMAGE_SIZE) // (2 * PAPER_IMAGE_SIZE)
    return rounded + (rounded == 0)  # One expression for both ints and tracers.


class RandomBlock(NamedTuple):
    """Everything that a built-in transform derives from its PRNG key.

    Attributes:
        uniforms: Samples from [0, 1), with shape (12,).
        noise_key: A PRNG key for per-pixel noise.
    """

    uniforms: jax.Array
    noise_key: jax.Array


def sample_block(key: jax.Array) -> RandomBlock:
    """Returns the random values of one transform of one image."""
    uniforms = jax.random.uniform(jax.random.fold_in(key, 0), (_UNIFORMS_PER_BLOCK,), jnp.float32)
    return RandomBlock(uniforms, jax.random.fold_in(key, 1))


@dataclasses.dataclass(frozen=True)
class BuiltInSampler:
    """The `Transform.draw` of a built-in transform. It accepts a key or that key's `RandomBlock`.

    All transforms can thus use one call of `sample_block`, whose hashing is slow to compile.

    Attributes:
        sample_parameters: One of the `sample_*_parameters` functions.
        fixed_image_size: The size to which lengths are scaled. None uses the image's.
    """

    sample_parameters: Callable[[ParameterSampler], Parameters]
    fixed_image_size: int | None

    def __call__(self, key: jax.Array | RandomBlock, image_shape: ImageShape) -> Parameters:
        block = key if isinstance(key, RandomBlock) else sample_block(key)
        sampler = ParameterSampler(block, image_shape, self.get_image_size(image_shape))
        return self.sample_parameters(sampler)

    def get_image_size(self, image_shape: ImageShape) -> int:
        """Returns the size in pixels to which lengths are scaled for the HWC `image_shape`."""
        return self.fixed_image_size or min(image_shape[:2])


class ParameterSampler:
    """Consumes the uniforms of one block in order, which is cheaper than a key per parameter.

    The `sample_*` methods return a scalar, or a vector if they are given a `count`.

    Attributes:
        image_shape: The image's (height, width, channels).
        image_size: The size in pixels to which lengths are scaled.
        noise_key: A PRNG key for per-pixel noise.
    """

    def __init__(self, block: RandomBlock, image_shape: ImageShape, image_size: int) -> None:
        self.image_shape = image_shape
        self.image_size = image_size
        self.noise_key = block.noise_key
        self._unused_uniforms = block.uniforms

    def sample_uniform(self, low: float, high: float, count: int | None = None) -> jax.Array:
        """Returns uniform floats in [low, high)."""
        uniforms, self._unused_uniforms = jnp.split(self._unused_uniforms, [count or 1])
        return low + (high - low) * (uniforms if count else uniforms[0])

    def sample_integer(self, low: int, high: int, count: int | None = None) -> jax.Array:
        """Returns uniform integers from `low` to `high` inclusive."""
        return low + self.sample_uniform(0, high - low + 1, count).astype(jnp.int32)

    def sample_rounded(self, low: float, high: float, count: int | None = None) -> jax.Array:
        """Returns rounded uniform floats, so an integer `low` or `high` is half as likely."""
        return jnp.round(self.sample_uniform(low, high, count)).astype(jnp.int32)

    def sample_bernoulli(self) -> jax.Array:
        """Returns True with probability ½."""
        return self.sample_uniform(0, 1) < 0.5

    def sample_weights(self, count: int) -> jax.Array:
        """Returns uniform floats in (0, 1] divided by their sum, which is never zero."""
        weights = 1 - self.sample_uniform(0, 1, count)
        return weights / weights.sum()

    def select_channels(self, values: jax.Array) -> jax.Array:
        """Returns one of three `values` for each of the image's channels."""
        return values[: self.image_shape[2]]

    def tie_channels_randomly(self, values: jax.Array) -> jax.Array:
        """Returns `select_channels(values)`, or with probability ½ the first value for all."""
        return self.select_channels(jnp.where(self.sample_bernoulli(), values[0], values))

    def scale_length(self, length: jax.Array) -> jax.Array:
        """Returns an integer `length` at 224 px scaled to `image_size`."""
        return scale_length(length, self.image_size)


def sample_precision_parameters(sampler: ParameterSampler) -> Parameters:
    return {"levels": sampler.tie_channels_randomly(sampler.sample_integer(8, 200, 3))}


def sample_jpeg_parameters(sampler: ParameterSampler) -> Parameters:
    return {"quality": sampler.sample_integer(55, 95)}


def sample_swirl_parameters(sampler: ParameterSampler) -> Parameters:
    size_ratio = sampler.image_size / PAPER_IMAGE_SIZE
    return {
        "strength": sampler.sample_uniform(0.1, 2),
        "radius": sampler.sample_integer(10, 200) * jnp.float32(size_ratio),
        "centre": jnp.stack([sampler.sample_integer(1, size) for size in sampler.image_shape[:2]]),
    }


def sample_noise_parameters(sampler: ParameterSampler) -> Parameters:
    kinds = sampler.tie_channels_randomly(sampler.sample_integer(0, 5, 3))
    return {"kind": kinds, "key": sampler.noise_key}


def sample_fft_parameters(sampler: ParameterSampler) -> Parameters:
    gains = jax.random.uniform(sampler.noise_key, sampler.image_shape[:2], jnp.float32, 0.98, 1.02)
    return {"keep": sampler.select_channels(sampler.sample_uniform(0, 0.95, 3)), "gains": gains}


def sample_zoom_parameters(sampler: ParameterSampler) -> Parameters:
    # At least one pixel remains between opposite margins.
    max_margins = (jnp.array(sampler.image_shape[:2], jnp.int32).repeat(2) - 1) // 2
    margins = sampler.scale_length(sampler.sample_integer(10, 50, 4))
    return {"margins": jnp.minimum(margins, max_margins)}


def sample_seam_parameters(sampler: ParameterSampler) -> Parameters:
    """Samples seams along both axes, or along one, which the second count then selects."""
    first_count, second_count = sampler.sample_integer(10, 50, 2)
    carves_both_axes = sampler.sample_bernoulli()
    selects_columns = second_count < 30
    first_count = sampler.scale_length(first_count)
    second_count = sampler.scale_length(second_count)
    columns = jnp.where(carves_both_axes | selects_columns, first_count, 0)
    rows = jnp.where(carves_both_axes, second_count, jnp.where(selects_columns, 0, first_count))
    # The border is never carved.
    max_rows, max_columns = (max(size - 2, 0) for size in sampler.image_shape[:2])
    return {"columns": jnp.minimum(columns, max_columns), "rows": jnp.minimum(rows, max_rows)}


def sample_offset_parameters(
    sampler: ParameterSampler, max_offsets: tuple[float, float, float]
) -> Parameters:
    return {"offsets": sampler.sample_uniform(-1, 1, 3) * jnp.array(max_offsets, jnp.float32)}


def sample_histogram_parameters(sampler: ParameterSampler) -> Parameters:
    return {"bins": sampler.sample_integer(40, 256)}


def sample_clahe_parameters(sampler: ParameterSampler) -> Parameters:
    tile_sizes = sampler.sample_rounded(sampler.image_size / 10, sampler.image_size / 6, 6)
    tile_sizes = jnp.maximum(tile_sizes, 1)
    return {
        "tile_height": sampler.select_channels(tile_sizes[:3]),
        "tile_width": sampler.select_channels(tile_sizes[3:]),
        "clip_limit": sampler.select_channels(sampler.sample_uniform(0.01, 0.04, 3)),
        "per_channel": sampler.sample_bernoulli(),
    }


def get_clahe_bounds(image_size: int) -> Parameters:
    return {"tile_range": (max((image_size + 4) // 10, 1), max((image_size + 3) // 6, 1))}


def sample_stretch_parameters(sampler: ParameterSampler) -> Parameters:
    return {
        "low": sampler.select_channels(sampler.sample_uniform(1, 4, 3)),
        "high": sampler.select_channels(sampler.sample_uniform(96, 99, 3)),
        "per_channel": sampler.sample_bernoulli(),
    }


def sample_grey_mix_parameters(sampler: ParameterSampler) -> Parameters:
    return {"weights": sampler.sample_weights(3)}


def sample_partial_grey_parameters(sampler: ParameterSampler) -> Parameters:
    parameters = sample_grey_mix_parameters(sampler)
    return parameters | {"keep": jnp.maximum(sampler.sample_uniform(0, 1, 3), 0.2)}


def sample_two_thirds_grey_parameters(sampler: ParameterSampler) -> Parameters:
    return {"channel": sampler.sample_integer(0, 2), "weights": sampler.sample_weights(2)}


def sample_one_channel_grey_parameters(sampler: ParameterSampler) -> Parameters:
    parameters = sample_two_thirds_grey_parameters(sampler)
    return parameters | {"share": sampler.sample_uniform(0.1, 0.9)}


def sample_blur_parameters(sampler: ParameterSampler) -> Parameters:
    sigmas = sampler.tie_channels_randomly(sampler.sample_uniform(0.1, _MAX_BLUR_SIGMA, 3))
    return {"sigma": sigmas * (sampler.image_size / PAPER_IMAGE_SIZE)}


def get_blur_bounds(image_size: int) -> Parameters:
    return {"max_sigma": _MAX_BLUR_SIGMA * image_size / PAPER_IMAGE_SIZE}


def sample_radius_parameters(sampler: ParameterSampler, max_radius: int) -> Parameters:
    radii = sampler.tie_channels_randomly(sampler.sample_rounded(2, max_radius, 3))
    return {"radius": sampler.scale_length(radii)}


def get_radius_bounds(image_size: int, max_radius: int) -> Parameters:
    return {"max_radius": scale_length(max_radius, image_size)}


def sample_bilateral_parameters(sampler: ParameterSampler) -> Parameters:
    radii = sampler.select_channels(sampler.sample_rounded(2, MAX_BILATERAL_RADIUS, 3))
    return {
        "radius": sampler.scale_length(radii),
        "above": sampler.select_channels(sampler.sample_rounded(5, 20, 3)),
        "below": sampler.select_channels(sampler.sample_rounded(5, 20, 3)),
    }


def sample_total_variation_parameters(sampler: ParameterSampler) -> Parameters:
    return {"weight": sampler.sample_uniform(0.05, 0.25), "per_channel": sampler.sample_bernoulli()}


def sample_wavelet_parameters(sampler: ParameterSampler) -> Parameters:
    return {
        # The public ports choose from db1, haar, db2 and sym9, and haar is db1.
        "wavelet": jnp.maximum(sampler.sample_integer(-1, 2), 0),
        "soft": sampler.sample_bernoulli(),
        "ycbcr": sampler.sample_bernoulli(),
        "spin": sampler.sample_bernoulli(),
    }


def sample_nonlocal_means_parameters(sampler: ParameterSampler) -> Parameters:
    return {
        "strength": sampler.sample_uniform(0.6, 1.15),
        "patch": jnp.maximum(sampler.scale_length(sampler.sample_integer(5, _MAX_PATCH_SIZE)), 3),
        "reach": sampler.scale_length(sampler.sample_integer(6, _MAX_PATCH_DISTANCE)),
        "joint": sampler.sample_bernoulli(),
    }


def get_nonlocal_means_bounds(image_size: int) -> Parameters:
    return {
        "max_patch": max(scale_length(_MAX_PATCH_SIZE, image_size), 3),
        "max_reach": scale_length(_MAX_PATCH_DISTANCE, image_size),
    }
