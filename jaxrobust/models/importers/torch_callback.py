"""A model that PyTorch runs on the host, for a module that cannot be exported."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.errors import InputError
from jaxrobust.models.importers.base import Normalisation, require_image_shape
from jaxrobust.models.importers.torch_runner import TorchRunner
from jaxrobust.models.model import Architecture, Model
from jaxrobust.models.networks import NetworkSpec

NETWORK_NAME = "pytorch_callback"


class CallbackNetwork(nn.Module):
    """Calls `runner`, which holds the weights, for the logits and for their gradient."""

    classes: int
    runner: TorchRunner

    def __call__(self, x: jax.Array, *, train: bool) -> jax.Array:
        require_image_shape(x.shape[1:], self.runner.image_shape)
        if x.dtype == jnp.bfloat16:
            raise InputError(f"{self.runner.name} runs in PyTorch, so its dtype must be float32.")
        return _call_module(self.runner, x)


def make_callback_model(runner: TorchRunner, normalisation: Normalisation) -> Model:
    """Returns the classifier that normalises its images and passes them to `runner`."""
    spec = NetworkSpec(
        functools.partial(CallbackNetwork, runner=runner),
        accepts_any_size=False,
        fingerprint_salt=runner.compute_digest(),
    )
    architecture = Architecture(
        NETWORK_NAME, runner.class_count, runner.image_shape, *normalisation, spec=spec
    )
    return Model(architecture, {"params": {}})


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _call_module(runner: TorchRunner, x: jax.Array) -> jax.Array:
    result = jax.ShapeDtypeStruct((len(x), runner.class_count), np.float32)
    return jax.pure_callback(runner.compute_outputs, result, x, vmap_method="sequential")


def _call_forward(runner: TorchRunner, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return _call_module(runner, x), x


def _call_backward(runner: TorchRunner, x: jax.Array, cotangents: jax.Array) -> tuple[jax.Array]:
    result = jax.ShapeDtypeStruct(x.shape, np.float32)
    callback = runner.compute_gradients
    return (jax.pure_callback(callback, result, x, cotangents, vmap_method="sequential"),)


_call_module.defvjp(_call_forward, _call_backward)
