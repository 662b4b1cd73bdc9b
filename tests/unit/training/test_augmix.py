import jax
import numpy as np
import pytest
from PIL import Image, ImageOps

from jaxrobust.data import load_dataset
from jaxrobust.training.augmix import apply_operation

pytestmark = pytest.mark.numerical


def test_augmix_operations_match_pillow():
    pixels = (load_dataset("digits:test").images[3] * 0.7 + np.arange(28)[:, None] * 2).astype("u1")
    image = Image.fromarray(pixels[..., 0])

    def apply_affine(*matrix):
        return image.transform(image.size, Image.AFFINE, matrix, resample=Image.BILINEAR)

    expected = [
        ImageOps.autocontrast(image),
        ImageOps.equalize(image),
        ImageOps.posterize(image, 3),
        ImageOps.solarize(image, 256 - 71),
        image.rotate(8, resample=Image.BILINEAR),
        apply_affine(1, 0.084, 0, 0, 1, 0),
        apply_affine(1, 0, 0, 0.084, 1, 0),
        apply_affine(1, 0, 2, 0, 1, 0),
        apply_affine(1, 0, 0, 0, 1, 2),
    ]
    apply_all = jax.jit(jax.vmap(apply_operation, (None, 0, None)))
    actual = 255 * np.array(apply_all(pixels / np.float32(255), np.arange(9), 0.28))[..., 0]
    errors = abs(actual - np.array(expected))[:, 3:-3, 3:-3].mean((1, 2))
    assert (errors < [1, 8, 1, 1, 1, 1, 1, 1, 1]).all(), errors
