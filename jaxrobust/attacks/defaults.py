"""The default attacks in pixel space: those on every image, and the follow-ups on some."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from jaxrobust.attacks.base import MAX_STEPS, AttackMethod
from jaxrobust.attacks.registry import ATTACKS, FALLBACK
from jaxrobust.attacks.square import Square
from jaxrobust.interfaces import Defense, ImageShape, get_defense_properties

_SQUARE_QUERIES_PER_STEP = 50  # The ratio of its default steps to those of the gradient attacks.


class FollowUp(NamedTuple):
    """An attack on only the images on which every earlier candidate has failed.

    Attributes:
        attack: The attack.
        needs_gradient_failure: Whether it is also limited to images with an unusable gradient.
    """

    attack: AttackMethod
    needs_gradient_failure: bool


def list_default_attacks(
    defense: Defense | None, image_shape: ImageShape, targeted: bool
) -> list[str]:
    """Returns the strongest measured attacks, and more if the defense's gradient may mislead."""
    names = ["apgd_ce", "apgd_dlr"] if defense is None else ["annealed_ce"]
    names.append("annealed_linear")
    if not targeted:
        names.append("annealed_top5")
    if "exact" in get_defense_properties(defense).list_alternative_gradients(image_shape):
        names.append("annealed_exact")
    if _allows_identity_gradient(defense, image_shape):
        names.append("annealed_identity")
    return names


def make_follow_ups(
    defense: Defense | None, image_shape: ImageShape, targeted: bool, is_deterministic: bool
) -> dict[str, FollowUp]:
    """Returns the default follow-ups by name, in the order in which they run: cheapest first."""
    unconditional = []
    conditional = ["annealed_straight_through"]
    if is_deterministic and not targeted:
        unconditional.append("multi_targeted")
        conditional.append("multi_targeted_straight_through")
        if _allows_identity_gradient(defense, image_shape):
            conditional.append("multi_targeted_identity")
    if is_deterministic:
        conditional.append("square")
    conditional.append(FALLBACK)
    return {
        name: FollowUp(ATTACKS[name], needs_gradient_failure=name in conditional)
        for name in unconditional + conditional
    }


def scale_query_count(attack: AttackMethod) -> AttackMethod:
    """Returns a follow-up whose `steps` the caller replaced, with Square's converted to queries."""
    if not isinstance(attack, Square):
        return attack
    return dataclasses.replace(
        attack, steps=min(_SQUARE_QUERIES_PER_STEP * attack.steps, MAX_STEPS)
    )


def is_deterministic_defense(defense: Defense | None, image_shape: ImageShape) -> bool:
    """Returns whether there is no defense, or a user-defined one that does not use its keys."""
    properties = get_defense_properties(defense)
    if defense is None or not properties.has_custom_code or properties.share_chain:
        return properties.is_identity
    jaxpr = _trace_defense(defense, image_shape).jaxpr
    _, (uses_keys, _) = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return not uses_keys


def _allows_identity_gradient(defense: Defense | None, image_shape: ImageShape) -> bool:
    properties = get_defense_properties(defense)
    if defense is None or "identity" not in properties.list_alternative_gradients(image_shape):
        return False
    if properties.preserves_shape:
        return True
    return _trace_defense(defense, image_shape).out_avals[0].shape == (1, *image_shape)


def _trace_defense(defense: Defense, image_shape: ImageShape) -> core.ClosedJaxpr:
    images = jax.ShapeDtypeStruct((1, *image_shape), np.float32)
    keys = jax.random.split(jax.random.key(0), 1)
    return jax.make_jaxpr(lambda *inputs: defense(*inputs))(keys, images)
