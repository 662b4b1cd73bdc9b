"""Independent float64 references, written from the definitions, and shared inputs."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import ndimage, stats

from jaxrobust.data import load_dataset


def _make_center_offsets(image):
    centre = (np.array(image.shape[:2]) - 1) / 2
    return centre, *(np.indices(image.shape[:2]) - centre[:, None, None])


def _interpolate_bilinear(image, rows, columns):
    channels = image.astype(float).transpose(2, 0, 1)
    planes = [
        ndimage.map_coordinates(c, [rows, columns], order=1, mode="grid-constant") for c in channels
    ]
    return np.stack(planes, axis=2)


def make_disc_mask(image):
    centre, u, v = _make_center_offsets(image)
    return (np.hypot(u, v) <= centre.min() + 1e-9)[..., None]


def rotate_image(image, degrees):
    (cy, cx), u, v = _make_center_offsets(image)
    cos = np.cos(np.radians(float(degrees)))
    sin = np.sin(np.radians(float(degrees)))
    return _interpolate_bilinear(image, cy + u * cos + v * sin, cx + v * cos - u * sin)


def scale_image(image, factor):
    (cy, cx), u, v = _make_center_offsets(image)
    factor = float(factor)
    inside = (abs(u) <= factor * cy + 1e-12) & (abs(v) <= factor * cx + 1e-12)
    return _interpolate_bilinear(image, cy + u / factor, cx + v / factor) * inside[..., None]


def make_worst_case_images():
    """Returns images, by name, on which a bound that omits a term fails."""
    rng = np.random.default_rng(1)
    images = {
        "noise": rng.random((12, 12, 3)),
        "checkerboard": np.indices((13, 13, 1)).sum(0) % 2,
        "pixel": np.zeros((16, 16, 1)),
        "corner": np.zeros((16, 16, 1)),
        "wide": rng.random((7, 16, 3)).round(),
        "white": np.ones((9, 12, 1)),
        "line": rng.random((1, 9, 1)),
    }
    images["pixel"][3, 11] = images["corner"][0, 0] = 1
    return {name: image.astype(np.float32) for name, image in images.items()}


def load_digit(index=3):
    return load_dataset("digits:test").images[index] / np.float32(255)


def _classify_linear(weights, offset, images):
    score = (images * weights).sum(axis=(1, 2, 3)) - offset
    return jnp.stack([jnp.zeros_like(score), score], axis=1)


def make_linear_classifier(weights, offset):
    """Predicts 1 where weights·x > offset: under noise σ, with probability Φ(margin / σ‖w‖)."""
    return jax.tree_util.Partial(_classify_linear, np.float32(weights), np.float32(offset))


def compute_min_probability(clean, attacked):
    """Returns the minimum clean probability of a set of attacked probability ½ (Neyman-Pearson)."""
    clean, attacked = clean[attacked > 0], attacked[attacked > 0]
    order = np.argsort(clean / attacked)
    return np.interp(
        0.5, np.append(0, attacked[order].cumsum()), np.append(0, clean[order].cumsum())
    )


def compute_min_probability_after_relighting(k, b, sigma_k, sigma_b):
    """Returns `compute_min_probability` for contrast and brightness, overestimated by the grid."""
    edges = np.linspace(-8, 8, 301)

    def compute_probabilities(k, b):
        brightness = stats.norm.cdf(edges * sigma_b, b, sigma_b * np.exp(-k))
        return np.outer(np.diff(stats.norm.cdf(edges - k / sigma_k)), np.diff(brightness))

    return compute_min_probability(compute_probabilities(0, 0), compute_probabilities(k, b))


def simulate_job(job, success_probability, rng):
    """Runs `job` on simulated votes for class 1, and returns its result and its requests."""
    requests = []
    try:
        requests.append(next(job))
        while True:
            rates = success_probability(np.asarray(requests[-1].parameters, float))
            requests.append(job.send((rng.random(requests[-1].size) < rates).astype(int)))
    except StopIteration as stop:
        return stop.value, requests
