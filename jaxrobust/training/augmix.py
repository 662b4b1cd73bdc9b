"""AugMix (Hendrycks et al., ICLR 2020), which the corruption benchmarks compare with."""

import jax
import jax.numpy as jnp

from jaxrobust import transforms
from jaxrobust.transforms import geometric

_CHAIN_COUNT = 3
_MAX_DEPTH = 3
_STRENGTH_RANGE = (0.01, 0.3)  # A fraction of each operation's maximum: the authors' severity of 3.
_OPERATION_COUNT = 9


def apply_augmix(key: jax.Array, image: jax.Array) -> jax.Array:
    """Returns an HWC `image` blended with a random mixture of 3 chains of 1 to 3 operations."""
    weight_key, blend_key, depth_key, step_key = jax.random.split(key, 4)

    def apply_chain(keys: jax.Array, depth: jax.Array) -> jax.Array:
        def apply_step(index: jax.Array, current: jax.Array) -> jax.Array:
            return jnp.where(index < depth, _apply_random_operation(keys[index], current), current)

        return jax.lax.fori_loop(0, _MAX_DEPTH, apply_step, image)

    depths = jax.random.randint(depth_key, (_CHAIN_COUNT,), 1, _MAX_DEPTH + 1)
    chains = jax.vmap(apply_chain)(jax.random.split(step_key, (_CHAIN_COUNT, _MAX_DEPTH)), depths)
    weights = jax.random.exponential(
        weight_key, (_CHAIN_COUNT, 1, 1, 1), jnp.float32
    )  # Dirichlet(1).
    mixture = (weights * chains).sum(0) / jnp.maximum(weights.sum(), 1e-30)
    return image + jax.random.uniform(blend_key, (), jnp.float32) * (mixture - image)


def apply_operation(image: jax.Array, operation_index: jax.Array, strength: jax.Array) -> jax.Array:
    """Returns `image` after one of AugMix's nine operations.

    Args:
        image: HWC, in [0, 1].
        operation_index: 0 stretches the contrast, 1 equalises, 2 posterises, 3 solarises, 4
            rotates, 5 and 6 shear, and 7 and 8 shift.
        strength: In [-1, 1], as a fraction of the maximum. Its sign is a warp's direction.
    """
    low = image.min((0, 1))
    high = image.max((0, 1))
    stretched = jnp.where(high > low, (image - low) / jnp.maximum(high - low, 1e-30), image)
    levels = jnp.round(255 * image)
    quantum = 16 * 2 ** jnp.floor(4 * abs(strength))
    posterised = jnp.floor(levels / quantum) * quantum / 255
    solarised = jnp.where(levels >= 256 - jnp.floor(256 * abs(strength)), 1 - image, image)

    # The five warps use one interpolation, in which the four that are not selected have strength 0.
    is_selected = operation_index == jnp.arange(4, _OPERATION_COUNT)
    rotation, shear_x, shear_y, shift_x, shift_y = jnp.where(is_selected, strength, 0)
    height, width = image.shape[:2]
    rows, columns = geometric.compute_rotation_source(image.shape, jnp.trunc(30 * rotation))
    source = (
        rows + 0.3 * shear_y * (columns + width / 2) + jnp.trunc(shift_y * height / 3),
        columns + 0.3 * shear_x * (rows + height / 2) + jnp.trunc(shift_x * width / 3),
    )
    recoloured = [stretched, transforms.equalise_histogram(image, 256), posterised, solarised]
    return jax.lax.select_n(
        jnp.minimum(operation_index, 4), *recoloured, geometric.interpolate_bilinear(image, source)
    )


def _apply_random_operation(key: jax.Array, image: jax.Array) -> jax.Array:
    index_key, strength_key, sign_key = jax.random.split(key, 3)
    strength = jax.random.uniform(strength_key, (), jnp.float32, *_STRENGTH_RANGE)
    sign = jax.random.rademacher(sign_key, (), jnp.float32)
    operation_index = jax.random.randint(index_key, (), 0, _OPERATION_COUNT)
    return apply_operation(image, operation_index, sign * strength)
