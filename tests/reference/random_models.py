"""Random weights from NumPy, which avoids compiling the initialisers."""

import jax
import numpy as np

from jaxrobust.models import Architecture, Model
from jaxrobust.models.model import Variables


def make_random_model(architecture: Architecture) -> Model:
    return Model(
        architecture, make_random_variables(jax.eval_shape(architecture.init, jax.random.key(0)))
    )


def make_random_variables(shapes: Variables) -> Variables:
    """Returns variables whose activations and gradients are not subnormal, which slows a CPU."""
    rng = np.random.default_rng(0)

    def sample_leaf(leaf: jax.ShapeDtypeStruct) -> jax.Array:
        if leaf.ndim == 1:
            return jax.device_put(np.float32(rng.uniform(0.5, 1, leaf.shape)))
        scale = np.prod(leaf.shape[:-1]) ** -0.5
        return jax.device_put(np.float32(rng.normal(0, scale, leaf.shape)))

    return jax.tree.map(sample_leaf, shapes)
