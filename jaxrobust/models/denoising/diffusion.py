"""One-step denoising with a pretrained diffusion model (Carlini et al., ICLR 2023)."""

import dataclasses
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrobust.errors import InputError
from jaxrobust.models.denoising.unet import Parameters, UNet


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class DiffusionDenoiser:
    """A callable `(images, sigma) -> images`, and a pytree of its weights.

    Attributes:
        network: The network that predicts the noise.
        image_shape: The HWC shape of the images that it was trained on.
        parameters: The network's weights.
        timestep_sigmas: The standard deviation of the noise at each timestep, in pixel units.
    """

    network: UNet = dataclasses.field(metadata={"static": True})
    image_shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    parameters: Parameters = dataclasses.field(repr=False)
    timestep_sigmas: jax.Array = dataclasses.field(repr=False)

    def __call__(self, images: jax.Array, sigma: ArrayLike) -> jax.Array:
        """Returns the estimate, in [0, 1], of NHWC `images` without Gaussian noise of `sigma`.

        It uses the timestep whose noise is nearest to `sigma`.
        """
        if images.shape[1:] != self.image_shape:
            raise InputError(
                f"denoiser was trained on images of shape {self.image_shape}, "
                f"got a batch of shape {images.shape}.",
                parameter="denoiser",
            )
        return _denoise_in_one_step(self, images, sigma)

    def fingerprint(self) -> str:
        """Returns a hash of the network's settings, weights and noise schedule. Runs store it."""
        digest = hashlib.sha256(repr(dataclasses.astuple(self.network)).encode())
        for array in jax.tree.leaves(self):
            digest.update(np.asarray(array).tobytes())
        return digest.hexdigest()[:16]


@jax.jit
def _denoise_in_one_step(
    denoiser: DiffusionDenoiser, images: jax.Array, sigma: ArrayLike
) -> jax.Array:
    # The model's images x lie in [-1, 1], so its noise is s = 2σ and its input (x + sε)/√(1 + s²).
    timestep = jnp.abs(denoiser.timestep_sigmas - sigma).argmin()
    timestep_sigma = denoiser.timestep_sigmas[timestep]
    inputs = (2 * images - 1) * jax.lax.rsqrt(1 + (2 * timestep_sigma) ** 2)
    outputs = denoiser.network.predict_noise(denoiser.parameters, inputs, timestep)
    noise = outputs[..., : images.shape[-1]]  # Further channels hold a learned variance.
    return jnp.clip(images - timestep_sigma * noise, 0, 1)
