"""`predict` with smoothing, against a jitted loop over one image at a time."""

import jax
import numpy as np

from benchmarks.timing import Comparison, measure_forward_floor, time_call
from jaxrobust import Smoothing, predict
from jaxrobust.models import Architecture, Model
from tests.reference.random_models import make_random_model


def benchmark_prediction(architecture: Architecture) -> Comparison:
    """Runs for about three seconds. The weights are random, which does not affect the time."""
    key = jax.random.key(0)
    smoothing = Smoothing(pixel=0.25)
    model = make_random_model(architecture)
    floor = measure_forward_floor(model)
    images = np.random.default_rng(0).random((4, *architecture.image_shape), np.float32)
    sample_count = max(16, int(3 / floor / len(images)))
    batch_size = min(sample_count, 400)
    batch_count = sample_count // batch_size

    @jax.jit
    def compute_votes(model: Model, image: jax.Array, key: jax.Array) -> jax.Array:
        noise = jax.random.normal(key, (batch_size, *image.shape))
        return model(image + smoothing.pixel * noise).argmax(-1)

    def run_baseline() -> None:
        for index, image in enumerate(images):
            for batch_key in jax.random.split(jax.random.fold_in(key, index), batch_count):
                np.bincount(compute_votes(model, image, batch_key))

    def run_predict(images: np.ndarray) -> object:
        return predict(model, images, key=key, defense=smoothing, samples=sample_count)

    run_predict(images[:1])
    compute_votes(model, images[0], key).block_until_ready()
    seconds = time_call(lambda: run_predict(images))[0] / (len(images) * sample_count)
    baseline = time_call(run_baseline)[0] / (len(images) * batch_count * batch_size)
    name = f"predict, {architecture.name}, {architecture.image_shape[0]} px, per 1,000 samples"
    notes = [f"baseline: a jitted batch of {batch_size} samples of one image at a time"]
    return Comparison(name, 1000 * seconds, 1000 * baseline, 1000 * floor, notes)
