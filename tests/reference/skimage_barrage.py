"""The barrage as the paper ran it: one image at a time, in scikit-image, Pillow and NumPy.

It is the benchmarks' baseline and the tests' oracle, and shares no code with the device backend.
"""

import numpy as np
from scipy import fft
from skimage import color, exposure, filters, transform, util

from jaxrobust.defenses.barrage.registry import get_builtin_transforms
from jaxrobust.transforms.host import map_channels

NOISES = ("gaussian", "speckle", "salt", "pepper", "s&p", "poisson")


def _add_noise(image, kind, key):
    rng = np.random.default_rng(key)
    return map_channels(
        lambda plane, kind: util.random_noise(plane, NOISES[kind], rng), image, kind
    )


def _perturb_spectrum(image, keep, gains):
    def perturb(plane, fraction):
        spectrum = fft.fft2(plane)
        height, width = plane.shape
        spectrum[max(1, int(height * fraction)) : int(height * (1 - fraction))] = 0
        spectrum[:, max(1, int(width * fraction)) : int(width * (1 - fraction))] = 0
        return fft.ifft2(spectrum * gains).real

    return map_channels(perturb, image, keep)


def _apply_swirl(image, strength, radius, centre):
    return transform.swirl(image, center=centre[::-1], strength=strength, radius=radius)


def _apply_zoom(image, margins):
    (above, below), (before, after) = np.reshape(margins, (2, 2))
    height, width, _ = image.shape
    return transform.resize(image[above : height - below, before : width - after], (height, width))


def _carve_seams(image, columns, rows):
    narrow = _remove_columns(image, columns)
    return transform.resize(
        _remove_columns(narrow.swapaxes(0, 1), rows).swapaxes(0, 1), image.shape[:2]
    )


def _remove_columns(image, count):
    if not count:
        return image
    energy = filters.sobel(color.rgb2gray(image) if image.shape[2] == 3 else image[..., 0])
    energy[:, [0, -1]] = np.inf
    for _ in range(count):
        cost = energy.copy()
        for above, row in zip(cost[:-1], cost[1:, 1:-1], strict=True):
            row += np.minimum(np.minimum(above[:-2], above[1:-1]), above[2:])
        keep = np.ones(cost.shape, bool)
        column = cost[-1].argmin()
        for row in reversed(range(len(cost))):
            column += cost[row, column - 1 : column + 2].argmin() - 1
            keep[row, column] = False
        energy = energy[keep].reshape(len(cost), -1)
        image = image[keep].reshape(*energy.shape, -1)
    return image


def _make_color_shift(convert, convert_back, clipped_channel_count, max_value=1):
    def shift(image, offsets):
        moved = convert(image) + offsets
        moved[..., :clipped_channel_count] = moved[..., :clipped_channel_count].clip(0, max_value)
        return convert_back(moved)

    return shift


def _stretch_contrast(image, low, high, per_channel):
    def stretch(values, *ends):
        return exposure.rescale_intensity(values, tuple(np.percentile(values, ends)), (0, 1))

    return (
        map_channels(stretch, image, low, high) if per_channel else stretch(image, low[0], high[0])
    )


def _apply_two_thirds_grey(image, channel, weights):
    others = np.arange(3) != channel
    result = image.copy()
    result[..., others] = (image[..., others] @ weights)[..., None]
    return result


def _apply_one_channel_grey(image, channel, weights, share):
    grey = image[..., np.arange(3) != channel] @ weights
    result = image.copy()
    result[..., channel] = share * grey + (1 - share) * image[..., channel]
    return result


_IMPLEMENTATIONS = {builtin.name: builtin.host for builtin in get_builtin_transforms()} | {
    "precision": lambda x, levels: np.round(x * np.float32(levels)) / np.float32(levels),
    "swirl": _apply_swirl,
    "noise": _add_noise,
    "fft": _perturb_spectrum,
    "zoom": _apply_zoom,
    "seam_carving": _carve_seams,
    "hsv": _make_color_shift(color.rgb2hsv, color.hsv2rgb, 3),
    "xyz": _make_color_shift(color.rgb2xyz, color.xyz2rgb, 3),
    "lab": _make_color_shift(color.rgb2lab, color.lab2rgb, 1, max_value=100),
    "yuv": _make_color_shift(color.rgb2yuv, color.yuv2rgb, 1),
    "stretch": _stretch_contrast,
    "grey_mix": lambda x, weights: (x @ weights)[..., None].repeat(3, axis=2),
    "partial_grey": lambda x, weights, keep: keep * x + (1 - keep) * (x @ weights)[..., None],
    "two_thirds_grey": _apply_two_thirds_grey,
    "one_channel_grey": _apply_one_channel_grey,
    "blur": lambda x, sigma: map_channels(filters.gaussian, x, sigma),
}


def apply_transform(name: str, image: np.ndarray, parameters: dict) -> np.ndarray:
    """Returns `image` after transform `name`, within [0, 1]. A `key` parameter seeds NumPy."""
    return _IMPLEMENTATIONS[name](image, **parameters).clip(0, 1).astype(np.float32)
