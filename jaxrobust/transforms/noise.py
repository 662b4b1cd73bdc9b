"""Random noise in the pixels, and random gains in the spectrum."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrobust.ops.distinct import count_distinct_magnitudes
from jaxrobust.ops.gradients import straight_through
from jaxrobust.ops.mapping import map_rows
from jaxrobust.transforms.validation import check_integers, validate_image

GAUSSIAN, SPECKLE, SALT, PEPPER, SALT_AND_PEPPER, POISSON = range(6)

_NOISE_STD = 0.1
_IMPULSE_PROBABILITY = 0.05


def add_noise(image: jax.Array, kind: ArrayLike, key: jax.Array) -> jax.Array:
    """Adds noise to each channel, as `skimage.util.random_noise` does.

    For a value x and a standard normal z (sampled with 16 bits, so |z| < 4.4), the kinds are:

    0. Gaussian: x + 0.1z.
    1. Speckle: x + 0.1xz.
    2. Salt: 1 with probability 0.05, and otherwise x.
    3. Pepper: 0 with probability 0.05, and otherwise x.
    4. Salt and pepper: 0 or 1, each with probability 0.025, and otherwise x.
    5. Poisson: Pois(Vx) / V, where V is the channel's count of distinct values, rounded up to a
       power of 2. Its derivative is defined as 1.

    Args:
        image: One HWC image.
        kind: For each channel, one of the numbers above.
        key: The PRNG key of the noise.
    """
    image = validate_image(image)
    check_integers("kind", kind, GAUSSIAN, POISSON)
    planes = jnp.moveaxis(image, 2, 0)
    kinds = jnp.broadcast_to(jnp.asarray(kind, jnp.int32), len(planes))
    noisy, derivative = map_rows(
        _add_plane_noise, jax.lax.stop_gradient(planes), _sample_uniform(key, planes.shape), kinds
    )
    return jnp.moveaxis(straight_through(noisy, derivative * planes), 0, 2)


def perturb_spectrum(image: jax.Array, keep: ArrayLike, gains: ArrayLike) -> jax.Array:
    """Zeroes high frequencies, scales the spectrum by `gains`, and returns the inverse's real part.

    Args:
        image: One HWC image.
        keep: For each channel, the fraction f of the unshifted spectrum that is kept at either end
            of an axis of length n: the indices from max(1, ⌊nf⌋) up to ⌊n(1 − f)⌋ are zeroed.
            For f ≥ ½, none is.
        gains: Real factors for the unshifted spectrum of every channel, with shape HW.
    """
    image = validate_image(image)
    height, width, _ = image.shape
    keep = jnp.asarray(keep, jnp.float32).reshape(-1, 1)
    gains = jnp.broadcast_to(jnp.asarray(gains, jnp.float32), (height, width))

    def compute_response(sign: int) -> jax.Array:
        """Returns the frequency response at `sign` times each frequency of `rfft2`."""
        rows = sign * np.arange(height) % height
        columns = sign * np.arange(width // 2 + 1) % width
        row_mask = _is_in_passband(rows, height, keep)[:, :, None]
        column_mask = _is_in_passband(columns, width, keep)[:, None, :]
        return (row_mask & column_mask) * gains[rows][:, columns]

    # The real part depends only on the response's even part, so half of the spectrum is enough.
    even_response = (compute_response(1) + compute_response(-1)) / 2
    spectrum = jnp.fft.rfft2(jnp.moveaxis(image, 2, 0))
    return jnp.moveaxis(jnp.fft.irfft2(even_response * spectrum, (height, width)), 0, 2)


def _is_in_passband(indices: np.ndarray, length: int, keep: jax.Array) -> jax.Array:
    stopband_start = jnp.maximum(jnp.floor(length * keep), 1)
    stopband_end = jnp.floor(length * (1 - keep))
    return (stopband_start > indices) | (stopband_end <= indices)


def _add_plane_noise(
    plane: jax.Array, uniform: jax.Array, kind: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns `plane` with noise, and its derivative. Each pixel uses one value of `uniform`."""
    normal = _compute_normal_quantile(uniform)
    is_impulse = uniform < _IMPULSE_PROBABILITY

    def add_poisson_noise() -> jax.Array:
        # Under vmap every plane runs this branch. Zeroing the others counts them in one round.
        level_count = count_distinct_magnitudes(jnp.where(kind == POISSON, plane, 0)).astype("f4")
        rate = level_count * jnp.maximum(plane, 0)
        return _compute_poisson_quantile(uniform, normal, rate) / level_count

    is_kept = ~is_impulse | (kind == GAUSSIAN) | (kind == POISSON)
    derivative = jnp.where(kind == SPECKLE, 1 + _NOISE_STD * normal, is_kept)
    is_salt = (kind == SALT) & is_impulse
    is_salt |= (kind == SALT_AND_PEPPER) & (uniform < _IMPULSE_PROBABILITY / 2)
    offset = jnp.where(kind == GAUSSIAN, _NOISE_STD * normal, is_salt)
    noisy = jax.lax.cond(kind == POISSON, add_poisson_noise, lambda: derivative * plane + offset)
    return noisy, derivative


def _sample_uniform(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Returns uniform samples in (0, 1) with 16 bits each, since random bits dominate the cost."""
    size = math.prod(shape)
    words = jax.random.bits(key, ((size + 1) // 2,), jnp.uint32)
    half_words = jnp.concatenate([words >> 16, words & 0xFFFF])[:size].reshape(shape)
    return (half_words.astype(jnp.float32) + 0.5) / 2**16


def _compute_normal_quantile(probability: jax.Array) -> jax.Array:
    return math.sqrt(2) * jax.lax.erf_inv(2 * probability - 1)


def _compute_poisson_quantile(probability: jax.Array, z: jax.Array, rate: jax.Array) -> jax.Array:
    """Returns the Poisson quantile of `probability`, whose normal quantile is `z`, at a fixed cost.

    For a `rate` below 4 it sums the mass function. For others it uses the Cornish–Fisher expansion
    to order 1/rate, whose distribution function is within 4e-4 of the true one.
    """
    mass = cdf = jnp.exp(-rate)
    exact_quantile = jnp.zeros_like(rate)
    for count in range(1, 16):
        exact_quantile += cdf < probability
        mass *= rate * (1 / count)
        cdf += mass
    std = jnp.sqrt(jnp.maximum(rate, 4))
    skew_term = 1 / 3 + z**2 / 6
    higher_terms = ((z**4 / 270 + 7 * z**2 / 810 - 8 / 405) / std - z / 36 - z**3 / 72) / std
    is_small = rate < 4
    approximation = jnp.maximum(jnp.floor(rate + std * z + skew_term + higher_terms), 0)
    return jnp.where(is_small, exact_quantile, approximation)
