"""A training step with its augmentation on the device, against augmenting on the host."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from scipy import ndimage

from benchmarks.timing import Comparison, measure_steady_seconds
from jaxrobust.configs import get_config
from jaxrobust.data.pipeline import iterate_training_batches
from jaxrobust.experiments.config import parse_config
from jaxrobust.experiments.datasets import load_training_data
from jaxrobust.experiments.training import make_classifier_trainer
from jaxrobust.runtime import sharding


def benchmark_training_step() -> Comparison:
    """The floor is the same update on copies that are already made."""
    config = get_config("demo")
    mesh = sharding.make_local_mesh()
    rng = np.random.default_rng(0)
    config.train.batch_size *= mesh.size
    data = load_training_data(parse_config(config))
    trainer = make_classifier_trainer(parse_config(config), data)
    batch = next(iterate_training_batches(data, trainer.batch_size, seed=0))
    unaugmented_trainer = dataclasses.replace(
        trainer, augmentation=lambda _, batch: jnp.asarray(batch.images)
    )
    full_step = trainer.make_step(mesh)
    unaugmented_step = unaugmented_trainer.make_step(mesh)
    state = jax.jit(trainer.init_state, out_shardings=sharding.make_replicated_sharding(mesh))()

    def measure_step(step, make_batch) -> float:
        def take_step() -> jax.Array:
            nonlocal state
            state, metrics = step(state, make_batch())
            return metrics["loss"]

        return measure_steady_seconds(take_step, 4)

    def augment_on_host() -> object:
        repeated_images = batch.images.repeat(2, axis=0)
        copies = [
            ndimage.rotate(x, rng.uniform(-55, 55), reshape=False, order=1) for x in repeated_images
        ]
        noisy = np.float32(copies + rng.normal(0, 0.12, repeated_images.shape))
        return batch._replace(images=noisy.reshape(-1, 2, *repeated_images.shape[1:]))

    augmented_batch = augment_on_host()
    return Comparison(
        f"train, mnist, per step of {trainer.batch_size} images, 2 copies each",
        measure_step(full_step, lambda: batch),
        measure_step(unaugmented_step, augment_on_host),
        measure_step(unaugmented_step, lambda: augmented_batch),
        ["baseline: rotation and noise by SciPy and NumPy on the host"],
    )
