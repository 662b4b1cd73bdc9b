"""Host implementations, in Pillow and scikit-image, of the transforms that are not smooth.

Each takes a float32 HWC NumPy image in [0, 1], and the parameters of the function in
`jaxrobust.transforms` that its docstring names. They may run in several threads at once.
"""

import contextlib
import io
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import Image
from skimage import exposure, filters, restoration  # These three load on first use.

from jaxrobust.transforms.constants import MAX_CONSTANT_RANGE, NOISE_FLOOR, WAVELETS


def map_channels(
    function: Callable[..., np.ndarray], image: np.ndarray, *parameters: Any
) -> np.ndarray:
    """Returns the HWC stack of `function(plane, *values)` over the channels of `image`.

    Each of `parameters` is a scalar, or has one value for each channel.
    """
    columns = (np.broadcast_to(parameter, image.shape[2]) for parameter in parameters)
    return np.dstack(
        [function(*row) for row in zip(np.moveaxis(image, 2, 0), *columns, strict=True)]
    )


def compress_jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    """Implements `transforms.jpeg`."""
    # The offset keeps rounding error from flooring an exact 8-bit level to the one below.
    levels = (255 * image + 1e-3).astype(np.uint8)
    file = io.BytesIO()
    pillow_image = Image.fromarray(levels if image.shape[2] == 3 else levels[..., 0])
    pillow_image.save(file, "JPEG", quality=int(quality))
    return np.asarray(Image.open(file), np.float32).reshape(image.shape) / 255


def equalise_histogram(image: np.ndarray, bins: int) -> np.ndarray:
    """Implements `transforms.equalise_histogram`."""

    def equalise_plane(plane: np.ndarray) -> np.ndarray:
        if np.ptp(plane) > MAX_CONSTANT_RANGE:
            return exposure.equalize_hist(plane, nbins=int(bins))
        return plane

    return map_channels(equalise_plane, image)


def apply_clahe(
    image: np.ndarray,
    tile_height: np.ndarray,
    tile_width: np.ndarray,
    clip_limit: np.ndarray,
    per_channel: bool,
) -> np.ndarray:
    """Implements `transforms.clahe`."""

    def equalise_tiles(pixels: np.ndarray, height: int, width: int, limit: float) -> np.ndarray:
        level_range = np.ptp(np.round(65535 * np.atleast_3d(pixels).max(2)))
        if level_range > 65535 * MAX_CONSTANT_RANGE:
            return exposure.equalize_adapthist(pixels, (height, width), limit)
        return pixels

    if per_channel or image.shape[2] == 1:
        return map_channels(equalise_tiles, image, tile_height, tile_width, clip_limit)
    return equalise_tiles(image, tile_height[0], tile_width[0], clip_limit[0])


def apply_median_filter(image: np.ndarray, radius: np.ndarray) -> np.ndarray:
    """Implements `transforms.median_filter`."""
    return _apply_rank_filter(filters.rank.median, image, radius)


def apply_mean_filter(image: np.ndarray, radius: np.ndarray) -> np.ndarray:
    """Implements `transforms.mean_filter`."""
    return _apply_rank_filter(filters.rank.mean, image, radius)


def apply_bilateral_filter(
    image: np.ndarray, radius: np.ndarray, above: np.ndarray, below: np.ndarray
) -> np.ndarray:
    """Implements `transforms.bilateral_filter`."""
    return _apply_rank_filter(filters.rank.mean_bilateral, image, radius, s0=above, s1=below)


def denoise_total_variation(image: np.ndarray, weight: float, per_channel: bool) -> np.ndarray:
    """Implements `transforms.total_variation`."""
    channel_axis = -1 if per_channel or image.shape[2] == 1 else None
    return restoration.denoise_tv_chambolle(image, weight=float(weight), channel_axis=channel_axis)


def shrink_wavelets(
    image: np.ndarray, wavelet: int, soft: bool, ycbcr: bool, spin: bool
) -> np.ndarray:
    """Implements `transforms.shrink_wavelets`."""
    uses_ycbcr = bool(ycbcr) and image.shape[2] == 3

    def denoise_image(shifted: np.ndarray) -> np.ndarray:
        is_denoised = _has_detail(shifted, stride=2 if WAVELETS[wavelet] == "db1" else 1)
        if uses_ycbcr and is_denoised.any():
            is_denoised[:] = True
        result = shifted.copy()
        if is_denoised.any():
            with np.errstate(invalid="ignore", divide="ignore"):
                result[..., is_denoised] = restoration.denoise_wavelet(
                    shifted[..., is_denoised],
                    wavelet=WAVELETS[wavelet],
                    mode="soft" if soft else "hard",
                    convert2ycbcr=uses_ycbcr,
                    channel_axis=-1,
                )
        return np.where(np.isfinite(result), result, shifted)

    # PyWavelets warns of boundary effects in small images, such as 32 px ones under sym9.
    with _ignore_warning("Level value of 1 is too high"):
        return restoration.cycle_spin(image, denoise_image, int(spin), workers=1, channel_axis=-1)


def denoise_nonlocal_means(
    image: np.ndarray, strength: float, patch: int, reach: int, joint: bool
) -> np.ndarray:
    """Implements `transforms.nonlocal_means`."""

    def denoise_channels(pixels: np.ndarray) -> np.ndarray:
        pixels = np.atleast_3d(pixels)
        if not _has_detail(pixels).all():
            return pixels
        # scikit-image suspects that a plane up to 4 px wide is a colour image.
        with _ignore_warning("image is size . on the last axis, but channel_axis"):
            sigma = restoration.estimate_sigma(pixels, average_sigmas=True, channel_axis=-1)
        bandwidth = float(strength * sigma)
        if not bandwidth > NOISE_FLOOR:
            return pixels
        denoised = restoration.denoise_nl_means(pixels, patch, reach, bandwidth, channel_axis=-1)
        return denoised.reshape(pixels.shape)

    return denoise_channels(image) if joint else map_channels(denoise_channels, image)


def _apply_rank_filter(
    rank_filter: Callable[..., np.ndarray],
    image: np.ndarray,
    radius: np.ndarray,
    **options: np.ndarray,
) -> np.ndarray:
    """Applies a function of `skimage.filters.rank` to each channel's 8-bit levels, on a disk."""

    def filter_plane(plane: np.ndarray, radius: int, *values: int) -> np.ndarray:
        levels = np.round(255 * plane).astype(np.uint8)
        rows, columns = np.ogrid[-radius : radius + 1, -radius : radius + 1]
        disk = rows**2 + columns**2 <= radius**2
        return rank_filter(levels, disk, **dict(zip(options, values, strict=True)))

    return map_channels(filter_plane, image, radius, *options.values()).astype(np.float32) / 255


def _has_detail(image: np.ndarray, stride: int = 1) -> np.ndarray:
    """Returns which channels have a noise estimate: those with diagonal detail in a 2×2 cell."""
    planes = np.moveaxis(image, 2, 0)
    vertical = planes[:, 1::stride] - planes[:, :-1:stride]
    diagonal = vertical[..., 1::stride] - vertical[..., :-1:stride]
    return (abs(diagonal) > NOISE_FLOOR).any((1, 2))


@contextlib.contextmanager
def _ignore_warning(pattern: str) -> Iterator[None]:
    """Ignores the UserWarnings whose message starts with `pattern`, until the context exits.

    `warnings.catch_warnings` saves and restores the entire filter list, so concurrent threads would
    restore each other's lists. Here each thread inserts one entry, and removes one.
    """
    active_filters: Any = warnings.filters
    entry = ("ignore", re.compile(pattern), UserWarning, None, 0)
    active_filters.insert(0, entry)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # `warnings.resetwarnings` empties the list.
            active_filters.remove(entry)
