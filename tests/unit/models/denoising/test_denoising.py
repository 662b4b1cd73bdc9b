"""Denoised smoothing. fixtures/diffusers/make.py wrote the models and diffusers' outputs."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrobust import InputError, Smoothing, Threat, certify, denoise
from jaxrobust.models.denoising.loading import load_denoiser
from tests.helpers import FIXTURES

DIFFUSERS = FIXTURES / "diffusers"


@pytest.mark.numerical
@pytest.mark.parametrize("name", ["flat", "pipeline"])
def test_denoiser_matches_diffusers(name):
    expected = np.load(DIFFUSERS / name / "expected.npz")
    with jax.default_matmul_precision("highest"):
        actual = load_denoiser(DIFFUSERS / name)(expected["images"], expected["sigma"])
    np.testing.assert_allclose(actual, expected["denoised"], atol=2e-5)


def classify_by_roughness(images):
    """Predicts 0 for a constant image, and 1 for a noisy one."""
    roughness = images.std((1, 2, 3))
    return jnp.stack([0.05 - roughness, roughness - 0.05], 1)


def replace_by_mean(images, sigma):
    return jnp.broadcast_to(images.mean((1, 2), keepdims=True), images.shape)


def test_denoise_certifies_model_that_fails_under_noise(key):
    arguments = np.full((1, 6, 6, 1), 0.5, np.float32), [0]
    options = {"key": key, "threat": Threat(l2=0.25), "smoothing": Smoothing(pixel=0.25)}
    assert not certify(classify_by_roughness, *arguments, **options).certified_correct.any()
    model = denoise(classify_by_roughness, replace_by_mean, 0.25)
    assert certify(model, *arguments, **options).certified_correct.all()


def test_denoise_returns_pytree_that_passes_sigma_and_converts_uint8():
    model = denoise(lambda images: images[:, 0, :, 0], lambda images, sigma: images - sigma, 0.25)
    logits = jax.jit(lambda model, images: model(images))(model, np.full((1, 1, 2, 1), 255, "u1"))
    np.testing.assert_allclose(logits, [[0.75, 0.75]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("runs/model", replace_by_mean, 0.1), "load_model"),
        ((classify_by_roughness, None, 0.1), "denoiser must be"),
        ((classify_by_roughness, replace_by_mean, 0), "sigma must be positive"),
        ((classify_by_roughness, "google/ddpm-cifar10-32", 0.1), "hf://google/ddpm-cifar10-32"),
        ((classify_by_roughness, DIFFUSERS, 0.1), "has no file unet/config.json"),
    ],
)
def test_denoise_rejects_invalid_argument(arguments, message):
    with pytest.raises(InputError, match=message):
        denoise(*arguments)


def test_denoiser_rejects_images_of_other_shape():
    with pytest.raises(InputError, match=r"shape \(8, 12, 3\)"):
        load_denoiser(DIFFUSERS / "flat")(np.zeros((1, 8, 8, 3), np.float32), 0.1)


@pytest.mark.parametrize(
    ("file_name", "option", "value"),
    [
        ("config.json", "resnet_time_scale_shift", "scale_shift"),
        ("config.json", "_class_name", "UNet2DConditionModel"),
        ("scheduler_config.json", "prediction_type", "v_prediction"),
    ],
)
def test_load_denoiser_names_unsupported_option(tmp_path, file_name, option, value):
    path = shutil.copytree(DIFFUSERS / "flat", tmp_path / "model") / file_name
    path.write_text(json.dumps(json.loads(path.read_text()) | {option: value}))
    with pytest.raises(InputError, match=f"{option} must be.*{value}"):
        load_denoiser(path.parent)
