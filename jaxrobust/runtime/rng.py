"""Derives the key of every random sample from one root key."""

import enum
import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrobust.errors import InputError

KEY_IMPLEMENTATION = "threefry2x32"  # Unlike those of "rbg", its samples do not depend on batching.


class RngStream(enum.IntEnum):
    """Gives each phase independent samples. Stored runs depend on these values."""

    INITIALIZE = 0
    SHUFFLE = 1
    AUGMENT = 2
    TRAIN = 3
    PREDICT = 4
    SELECT = 5
    CERTIFY = 6
    PROBE = 7
    ATTACK = 8
    TARGET = 9
    TRAIN_ATTACK = 10
    MIX = 11
    SEARCH = 12
    CROP = 13
    DROPOUT = 14


def derive_sample_key(
    key: jax.Array,
    stream: ArrayLike,
    image_id: ArrayLike = 0,
    step: ArrayLike = 0,
    sample_index: ArrayLike = 0,
) -> jax.Array:
    """Returns the key of one sample. It does not depend on chunks, devices or restarts.

    Args:
        key: A result of `make_root_key`.
        stream: An `RngStream`.
        image_id: The image's id.
        step: The step within the stream, such as a training step or the round of a test.
        sample_index: The sample's index within that step.
    """
    for counter in (stream, image_id, step, sample_index):
        key = jax.random.fold_in(key, counter)
    return key


def make_root_key(key: jax.Array) -> jax.Array:
    """Returns a threefry key for one typed or legacy `key` of any implementation."""
    key = _convert_to_typed_key(key)
    if key.shape:
        raise InputError(f"key must be a single key, got an array of shape {key.shape}.")
    if jax.random.key_impl(key) == KEY_IMPLEMENTATION:
        return key
    initial_key = jax.random.key(0, impl=KEY_IMPLEMENTATION)
    return functools.reduce(jax.random.fold_in, jax.random.key_data(key), initial_key)


def make_per_image_keys(keys: jax.Array, image_count: int) -> jax.Array:
    """Returns threefry keys with shape (image_count,), from as many keys or by splitting one."""
    keys = _convert_to_typed_key(keys)
    if not keys.shape:
        return jax.random.split(make_root_key(keys), image_count)
    if keys.shape != (image_count,):
        raise InputError(
            f"Pass one key, or one for each of the {image_count} images; got {keys.shape}."
        )
    return jax.vmap(make_root_key)(keys)


def _convert_to_typed_key(key: jax.Array) -> jax.Array:
    dtype = getattr(key, "dtype", None)
    if dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return key
    if dtype == jnp.uint32 and key.ndim:
        return jax.random.wrap_key_data(key)
    raise InputError(f"key must be a JAX random key such as jax.random.key(0), got {key!r}.")
