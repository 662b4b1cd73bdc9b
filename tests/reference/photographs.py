"""Photographs that come with scikit-image, at any size."""

import functools

import numpy as np
from skimage import color, data, transform


@functools.cache
def load_photographs(shape: tuple[int, int, int]) -> np.ndarray:
    """Four float32 images. Resizing takes their values off the 8-bit grid and off bin edges."""
    sources = (data.astronaut(), data.chelsea(), data.coffee(), data.rocket())
    images = np.stack([transform.resize(source, shape[:2]) for source in sources])
    return np.float32(images if shape[2] == 3 else color.rgb2gray(images)[..., None])
