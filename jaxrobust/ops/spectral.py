"""Filtering in the frequency domain."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.runtime.backend import get_profile


def filter_periodic(signals: jax.Array, gains: jax.Array) -> jax.Array:
    """Multiplies each frequency of real, periodic signals by a real gain.

    Args:
        signals: float32, with one period of n values along the last axis.
        gains: One for each frequency of `np.fft.rfftfreq(n)`, along the last axis.
    """
    length = signals.shape[-1]
    if get_profile().uses_fft:
        return jnp.fft.irfft(jnp.fft.rfft(signals) * gains, length)
    # The orthonormal Hartley transform is real, is its own inverse, and diagonalises even filters.
    indices = np.arange(length)
    fourier = np.fft.fft(np.eye(length), norm="ortho")
    hartley = np.float32(fourier.real - fourier.imag)
    spectrum = jnp.matmul(signals, hartley, precision="highest")
    spectrum *= gains[..., np.minimum(indices, length - indices)]
    return jnp.matmul(spectrum, hartley, precision="highest")
