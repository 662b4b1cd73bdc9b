"""Losses over several copies of each image."""

import math

import jax
import jax.numpy as jnp


def compute_consistency_loss(
    logits: jax.Array,
    labels: jax.Array,
    *,
    consistency: float,
    entropy: float,
    ensemble: bool = False,
) -> jax.Array:
    """Returns the loss of Jeong and Shin (NeurIPS 2020).

    With pᵢ the softmax of copy i and p̄ their mean, it is the mean over images and copies of
    CE(pᵢ, y) + consistency · KL(p̄ ‖ pᵢ) + entropy · H(p̄).

    Args:
        logits: With shape (images, copies, classes).
        labels: The classes y, with shape (images,).
        consistency: The weight of the divergence.
        entropy: The weight of the entropy.
        ensemble: Whether the first term is CE(p̄, y) instead.
    """
    log_p, log_mean = _compute_log_probabilities(logits)
    mean = jnp.exp(log_mean)
    log_prediction = log_mean if ensemble else log_p
    cross_entropy = -jnp.take_along_axis(log_prediction, labels[:, None, None], axis=2).mean()
    divergence = (mean * (log_mean - log_p)).sum(-1).mean()
    return cross_entropy + consistency * divergence - entropy * (mean * log_mean).sum(-1).mean()


def compute_augmix_loss(logits: jax.Array, labels: jax.Array, weight: float) -> jax.Array:
    """Returns the first copy's cross-entropy, plus the Jensen-Shannon divergence of all copies.

    Args:
        logits: With shape (images, copies, classes).
        labels: With shape (images,).
        weight: The weight of the divergence.
    """
    log_p, log_mean = _compute_log_probabilities(logits)
    divergence = (jnp.exp(log_p) * (log_p - log_mean)).sum(-1).mean()
    return weight * divergence - jnp.take_along_axis(log_p[:, 0], labels[:, None], 1).mean()


def _compute_log_probabilities(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the logarithm of each copy's softmax, and that of their mean."""
    log_p = jax.nn.log_softmax(logits)
    return log_p, jax.nn.logsumexp(log_p, axis=1, keepdims=True) - math.log(logits.shape[1])
