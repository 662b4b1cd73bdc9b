"""The objective of an attack: a formula of the logits, and the stage that averages the samples."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.errors import check_choice
from jaxrobust.runtime.validated_pytrees import register_validated_dataclass

type Formula = Callable[[jax.Array, jax.Array], jax.Array]  # One row of logits and a class.

FORMULAS = ("ce", "linear", "dlr", "top5")
AVERAGES = ("loss", "logits", "softmax")

_MAX_LOGIT = 1e18  # Replaces an infinite logit. A sum of many of them is still finite.


class LossTerms(NamedTuple):
    """The values that a loss can need from one sample, or their means over the samples."""

    loss: jax.Array
    logits: jax.Array
    softmax: jax.Array


@register_validated_dataclass
@dataclasses.dataclass(frozen=True)
class Loss:
    """An attack's objective for one image, with z the logits and y the true class.

    A targeted attack minimises the formula at its target. The named choices are pytree leaves, so
    all losses share one compilation.

    Attributes:
        formula: "ce" is the cross-entropy. "linear" is max_{j≠y} z_j − z_y. "dlr" divides that by
            the difference between the largest logit and the third largest (Croce and Hein, ICML
            2020), or for a target the mean of the third and fourth; with two classes it is
            "linear". "top5" is a soft minimum of the five largest other logits, minus z_y. A custom
            formula is a function of one row of logits and a class.
        average: "loss" is the mean of the formula over the samples. "logits" is the formula of the
            mean logits, and "softmax" that of the logarithm of the mean softmax.
    """

    formula: str | Formula = "ce"
    average: str = "loss"

    def __post_init__(self) -> None:
        if not callable(self.formula):
            check_choice("formula", self.formula, FORMULAS)
        check_choice("average", self.average, AVERAGES)

    @property
    def is_separable(self) -> jax.Array:
        """Whether a sample's contribution to the gradient is independent of the other samples."""
        return jnp.asarray(_get_choice_index(self.average, AVERAGES) == AVERAGES.index("loss"))

    def terms(self, logits: jax.Array, label: jax.Array, targeted: bool) -> LossTerms:
        """Returns the terms of one sample, whose `logits` have the shape (classes,)."""
        logits = jnp.nan_to_num(logits.astype(jnp.float32), posinf=_MAX_LOGIT, neginf=-_MAX_LOGIT)
        loss = self._apply_formula(logits, label, targeted)
        return LossTerms(loss, logits, jax.nn.softmax(logits))

    def value(self, mean: LossTerms, label: jax.Array, targeted: bool) -> jax.Array:
        """Returns the objective, given the `mean` of one image's terms over its samples."""
        averages_logits = _get_choice_index(self.average, AVERAGES) == AVERAGES.index("logits")
        logits = jnp.where(averages_logits, mean.logits, jnp.log(mean.softmax + 1e-30))
        return jnp.where(self.is_separable, mean.loss, self._apply_formula(logits, label, targeted))

    def slopes(self, mean: LossTerms, label: jax.Array, targeted: bool) -> LossTerms:
        """Returns the gradient of `value` in `mean`. For a separable loss it is constant."""
        gradient = jax.grad(self.value)(mean, label, targeted)
        return LossTerms(
            gradient.loss,
            jnp.where(self.is_separable, 0, gradient.logits),
            jnp.where(self.is_separable, 0, gradient.softmax),
        )

    def partition_fields(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the traced and the static fields. A name is traced as its index."""
        traced = {"average": _get_choice_index(self.average, AVERAGES)}
        if callable(self.formula):
            return traced, {"formula": self.formula}
        return traced | {"formula": _get_choice_index(self.formula, FORMULAS)}, {}

    def _apply_formula(self, logits: jax.Array, label: jax.Array, targeted: bool) -> jax.Array:
        sign = -1 if targeted else 1
        if callable(self.formula):
            return sign * self.formula(logits, label)
        values = [  # In the order of FORMULAS.
            _compute_cross_entropy(logits, label),
            compute_margin(logits, label),
            _compute_dlr(logits, label, targeted),
            _compute_top5_margin(logits, label),
        ]
        return sign * jnp.stack(values)[_get_choice_index(self.formula, FORMULAS)]


def compute_margin(logits: jax.Array, label: jax.Array) -> jax.Array:
    """Returns the largest other logit minus that of `label`, for `logits` of shape (classes,)."""
    return _mask_label(logits, label).max() - logits[label]


def _compute_cross_entropy(logits: jax.Array, label: jax.Array) -> jax.Array:
    # With log_softmax, the gradient in the label's logit is 0 once its probability rounds to 1.
    log_odds = jax.nn.logsumexp(_mask_label(logits, label)) - logits[label]
    return -jax.nn.log_sigmoid(-log_odds)


def _compute_dlr(logits: jax.Array, label: jax.Array, targeted: bool) -> jax.Array:
    if len(logits) < 3:
        return compute_margin(logits, label)
    top_logits = jax.lax.top_k(logits, min(len(logits), 4 if targeted else 3))[0]
    return compute_margin(logits, label) / (top_logits[0] - top_logits[2:].mean() + 1e-6)


def _compute_top5_margin(logits: jax.Array, label: jax.Array) -> jax.Array:
    other_logits = jax.lax.top_k(_mask_label(logits, label), min(len(logits) - 1, 5))[0]
    return -jax.nn.logsumexp(-other_logits) - logits[label]


def _mask_label(logits: jax.Array, label: jax.Array) -> jax.Array:
    return jnp.where(jnp.arange(len(logits)) == label, -jnp.inf, logits)


def _get_choice_index(choice: Any, names: tuple[str, ...]) -> Any:
    """Returns the index of a name in `names`. In a traced `Loss`, `choice` is already an index."""
    return np.int32(names.index(choice)) if isinstance(choice, str) else choice
