"""Pure functions from logits to votes, which can be jitted or called in a training step."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.interfaces import Classifier, Defense
from jaxrobust.runtime.rng import RngStream, derive_sample_key, make_root_key
from jaxrobust.validation import convert_to_float, derive_ids

# The label of an abstention. Unlike -1, it raises an error when used as a NumPy index.
ABSTAIN = -(2**31)
_MIN_LOGIT = -1e30  # Finite, so that sums and differences of logits are never NaN.


def compute_votes(logits: jax.Array) -> jax.Array:
    """Returns each row's argmax as int32, or ABSTAIN if the row holds a NaN or is all -inf."""
    has_vote = ~jnp.isnan(logits).any(-1) & (logits > -jnp.inf).any(-1)
    return jnp.where(has_vote, logits.argmax(-1).astype(jnp.int32), jnp.int32(ABSTAIN))


def compute_scores(logits: jax.Array) -> jax.Array:
    """Returns each row's softmax and its logits minus their maximum, as (rows, 2, classes).

    A float32 softmax alone loses the order of very small and of very large logits. A row with no
    vote is all zeros.
    """
    finite = jnp.nan_to_num(logits.astype(jnp.promote_types(logits.dtype, jnp.float32)))
    shifted = jnp.maximum(finite - finite.max(-1, keepdims=True), _MIN_LOGIT).astype(jnp.float32)
    scores = jnp.stack([jax.nn.softmax(shifted), shifted], -2)
    return jnp.where(compute_votes(logits)[..., None, None] == ABSTAIN, 0, scores)


def count_class_votes(votes: np.ndarray, class_count: int) -> np.ndarray:
    """Returns the counts of `votes`, without abstentions, as a NumPy array (class_count,)."""
    return np.bincount(votes[votes != ABSTAIN], minlength=class_count)


def vote_counts(
    key: jax.Array,
    classifier: Classifier,
    images: jax.Array,
    *,
    defense: Defense,
    samples: int,
    ids: jax.Array | None = None,
) -> jax.Array:
    """Returns each image's votes for each class, as int32 with shape (images, classes).

    This is a pure function that classifies one sample of every image at a time. Its samples are
    those of `predict` with the same `key`, `samples` and `ids`.

    Args:
        key: A JAX random key.
        classifier: Maps NHWC images in pixel units to logits.
        images: NHWC, as uint8 or as floats in [0, 1].
        defense: A function `(keys, images) -> images`, with one key for each image.
        samples: The number of samples of each image.
        ids: Integers with shape (images,) that select each image's noise. The default, a checksum
            of its pixels, needs a host callback.
    """
    images = jax.lax.stop_gradient(jnp.asarray(images))
    if ids is None:
        result_shape = jax.ShapeDtypeStruct((len(images),), jnp.int32)
        ids = jax.pure_callback(derive_ids, result_shape, images, vmap_method="sequential")
    key = make_root_key(key)
    images = convert_to_float(images)
    ids = jnp.asarray(ids)
    shape = jax.eval_shape(lambda batch: classifier(batch), images).shape

    def add_sample_votes(sample_index: jax.Array, counts: jax.Array) -> jax.Array:
        keys = jax.vmap(
            lambda image_id: derive_sample_key(key, RngStream.PREDICT, image_id, 0, sample_index)
        )(ids)
        votes = compute_votes(classifier(defense(keys, images)))
        return counts + (votes[:, None] == jnp.arange(shape[-1]))

    return jax.lax.fori_loop(0, samples, add_sample_votes, jnp.zeros(shape, jnp.int32))
