"""A classifier for the `small_data` fixture, which configs name as `FILE.py:load_classifier`."""

import jax.numpy as jnp


def load_classifier():
    return lambda images: -99 * (images.mean((1, 2)) - jnp.array([45, 135, 225]) / 255) ** 2


def load_nan_classifier():
    return lambda images: jnp.nan * load_classifier()(images)
