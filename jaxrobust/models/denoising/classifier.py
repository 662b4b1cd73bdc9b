"""The classifier that denoises its input before it calls another classifier."""

import dataclasses
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrobust.errors import InputError
from jaxrobust.interfaces import Classifier
from jaxrobust.models.denoising.loading import load_denoiser
from jaxrobust.validation import check_number, convert_to_float, reject_torch_module

Denoiser = Callable[[jax.Array, ArrayLike], jax.Array]  # Noisy NHWC images and σ, to images.


def denoise(
    model: Classifier,
    denoiser: Denoiser | str | os.PathLike,
    sigma: float,
    *,
    dtype: str = "float32",
) -> Classifier:
    """Returns the classifier that removes Gaussian noise from its input and then calls `model`.

    Certify it with `Smoothing(pixel=sigma)`, so that `model` needs no training under noise. The
    certificate holds for any denoiser and any `sigma`: a poor choice only certifies fewer images.

    Args:
        model: A classifier of clean images.
        denoiser: A diffusion model as `hf://OWNER/NAME` or a directory, or a deterministic function
            `(images, sigma) -> images`.
        sigma: The standard deviation of the noise, in pixel units.
        dtype: "float32" or "bfloat16", for a diffusion model.
    """
    reject_torch_module(model)
    if not callable(model):
        raise InputError(f"model must be a classifier, got {model!r}. Use load_model.", "model")
    if not check_number("sigma", sigma):
        raise InputError("sigma must be positive, got 0.", "sigma")
    if isinstance(denoiser, str | os.PathLike):
        denoiser = load_denoiser(denoiser, dtype)
    elif not callable(denoiser):
        raise InputError(f"denoiser must be a source or a function, got {denoiser!r}.", "denoiser")
    return DenoisedClassifier(_as_pytree(model), _as_pytree(denoiser), np.float32(sigma))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class DenoisedClassifier:
    """The result of `denoise`. It is a pytree, so a new `sigma` or new weights do not recompile."""

    model: Classifier
    denoiser: Denoiser
    sigma: ArrayLike

    def __call__(self, images: ArrayLike) -> jax.Array:
        return self.model(self.denoiser(convert_to_float(jnp.asarray(images)), self.sigma))


def _as_pytree(function: Callable) -> Callable:
    """Returns `function`, wrapped if it is a leaf, which `jax.jit` would reject as an argument."""
    is_leaf = jax.tree_util.treedef_is_leaf(jax.tree.structure(function))
    return jax.tree_util.Partial(function) if is_leaf else function
