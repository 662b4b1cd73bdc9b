"""A linear classifier and 40 images, whose strongest attack has a closed form."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxrobust import Smoothing, Threat, attack

_RNG = np.random.default_rng(0)
WEIGHTS = _RNG.normal(size=(4, 4, 1)).astype(np.float32)
IMAGES = _RNG.uniform(0.25, 0.75, (40, 4, 4, 1)).astype(np.float32)
SCORES = ((IMAGES - 0.5) * WEIGHTS).sum((1, 2, 3))
LABELS = (SCORES < 0).astype(int)
LINF = Threat(linf=0.03)
L2 = Threat(l2=0.1)
IS_ROBUST = abs(SCORES) > LINF.linf * abs(WEIGHTS).sum()  # Under LINF.
SMOOTHING = Smoothing(pixel=0.02)


def compute_logits(weights, images):
    score = ((images - 0.5) * weights).sum((1, 2, 3))
    return jnp.stack([score, -score, 0 * score - 100], axis=1)  # DLR needs a third class.


MODEL = Partial(compute_logits, WEIGHTS)


def run_attack(model=MODEL, images=IMAGES, labels=LABELS, **options):
    return attack(model, images, labels, **{"key": jax.random.key(0), "threat": LINF} | options)


def compute_optimal_images(threat):
    if threat.l2:
        perturbation = threat.l2 * WEIGHTS / np.linalg.norm(WEIGHTS)
    else:
        perturbation = threat.linf * np.sign(WEIGHTS)
    return IMAGES - np.sign(SCORES)[:, None, None, None] * perturbation


def compute_distances(images, threat):
    perturbations = (images.astype(float) - IMAGES).reshape(len(IMAGES), -1)
    return np.linalg.norm(perturbations, 2 if threat.l2 else np.inf, axis=1)


def assert_within_budget(images, threat):
    assert compute_distances(images, threat).max() <= (threat.l2 or threat.linf + 6e-8)
    assert images.min() >= 0
    assert images.max() <= 1
