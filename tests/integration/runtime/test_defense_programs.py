"""Properties of the traced programs of the built-in defenses, with all of their transforms."""

import re

import jax
import numpy as np
import pytest

from jaxrobust import Barrage, Smoothing
from jaxrobust.runtime.backend import use_profile
from jaxrobust.runtime.tracing import fingerprint_forward

IMAGES = np.zeros((2, 32, 32, 3), "f4")


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_barrage_is_cacheable(profile, key):
    with use_profile(profile):
        identity, _ = fingerprint_forward(lambda images: Barrage(5)(key, images), IMAGES)
    assert identity is not None


@pytest.mark.parametrize(
    "defense", [Barrage(5), Smoothing(pixel=0.1, blur=1, translation=1, contrast=0.1)], ids=type
)
def test_defense_has_no_host_callback_or_low_precision_product_on_tpu(defense, key):
    """By default, an accelerator rounds a product's operands to 10 bits or fewer."""
    with use_profile("tpu"):
        program = jax.jit(jax.value_and_grad(lambda images: defense(key, images).sum()))
        text = program.trace(IMAGES).lower(lowering_platforms=("tpu",)).as_text()
    assert "callback" not in text
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert all("HIGHEST" in line for line in products if "xf32>" in line)
