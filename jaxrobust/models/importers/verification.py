"""Checks that an imported model computes the same logits and input gradients as its source."""

from typing import NamedTuple

import jax
import numpy as np

from jaxrobust.errors import InputError
from jaxrobust.models.model import Architecture, Model
from jaxrobust.runtime.compilation import jit_program
from jaxrobust.runtime.sharding import make_local_mesh

# Rounding alone stays well below these. It matters more to a gradient, as it can switch a ReLU.
MAX_OUTPUT_ERROR = 1e-3
MAX_GRADIENT_ERROR = 5e-2


class Reference(NamedTuple):
    """What a source computes.

    Attributes:
        images: Shape (N, H, W, C), in pixel units.
        outputs: Shape (N, classes).
        gradients: The gradient of `sum(outputs * make_cotangents(outputs.shape))` with respect to
            `images`, or None if the source has no gradients.
    """

    images: np.ndarray
    outputs: np.ndarray
    gradients: np.ndarray | None = None


class ImportErrors(NamedTuple):
    """The relative differences from a `Reference`.

    Attributes:
        outputs: The largest difference, divided by the largest magnitude in the reference.
        gradients: The L2 norm of the difference, divided by that of the reference. Without a
            reference gradient, it is 0 if the gradient is finite, and otherwise NaN.
    """

    outputs: float
    gradients: float


def make_probe_images(architecture: Architecture, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns `count` fixed random NHWC images: in pixel units, and normalised."""
    generator = np.random.default_rng(0)
    noise = generator.random((count, *architecture.image_shape), np.float32)
    # After global pooling, images of noise alone would have nearly the same logits.
    colors = generator.random((count, 1, 1, noise.shape[-1]), np.float32)
    images = (noise + colors) / 2
    return images, (images - np.float32(architecture.mean)) / np.float32(architecture.std)


def make_cotangents(shape: tuple[int, ...]) -> np.ndarray:
    """Returns the fixed random weight of each output in the function that is differentiated."""
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def measure_errors(model: Model, reference: Reference, has_softmax: bool = False) -> ImportErrors:
    """Compares `model` with `reference`, whose outputs are probabilities if `has_softmax`."""

    def compute_outputs(model: Model, images: jax.Array) -> jax.Array:
        return jax.nn.softmax(model(images)) if has_softmax else model(images)

    def differentiate(model: Model, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        outputs, pull_back = jax.vjp(lambda x: compute_outputs(model, x), images)
        return outputs, pull_back(make_cotangents(outputs.shape))[0]

    program = jit_program(differentiate, make_local_mesh(), runs_once=True)
    with jax.default_matmul_precision("highest"):
        outputs, gradients = jax.device_get(program(model, reference.images))
    expected_gradients = gradients if reference.gradients is None else reference.gradients
    return ImportErrors(
        _compute_relative_error(outputs, reference.outputs, np.inf),
        _compute_relative_error(gradients, expected_gradients, 2),
    )


def verify_import(model: Model, reference: Reference, has_softmax: bool = False) -> ImportErrors:
    """Returns `measure_errors`, or raises InputError if one exceeds its tolerance."""
    if not np.isfinite(reference.outputs).all():
        raise InputError("Its outputs for random images are not finite.")
    errors = measure_errors(model, reference, has_softmax)
    if not errors.outputs <= MAX_OUTPUT_ERROR:
        raise InputError(
            f"The imported model's outputs differ from its source's by {errors.outputs:.2g}, "
            f"relative; the tolerance is {MAX_OUTPUT_ERROR}. The source must be deterministic, and "
            "its output for one image must not depend on the rest of the batch."
        )
    if np.isnan(errors.gradients):
        raise InputError("Its input gradients for random images are not finite.")
    if errors.gradients > MAX_GRADIENT_ERROR:
        raise InputError(
            f"The imported model's input gradients differ from its source's by "
            f"{errors.gradients:.2g}, relative; the tolerance is {MAX_GRADIENT_ERROR}. An export "
            "does not preserve detach(), no_grad() or a custom backward pass."
        )
    return errors


def _compute_relative_error(actual: np.ndarray, expected: np.ndarray, order: float) -> float:
    with np.errstate(all="ignore"):
        difference = np.linalg.norm(np.ravel(actual).astype(float) - expected.ravel(), order)
        return float(
            difference and difference / np.linalg.norm(expected.ravel().astype(float), order)
        )
