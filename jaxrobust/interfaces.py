"""The two callables that training, prediction, attack and certification are written against.

A classifier maps float32 NHWC images to logits of shape (images, classes). A defense maps one PRNG
key per image and NHWC images to NHWC images. Anything else that a caller needs to know about a
defense is in its `DefenseProperties`, so no caller tests its type or probes its attributes.
"""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

Classifier = Callable[[jax.Array], jax.Array]
Defense = Callable[[jax.Array, jax.Array], jax.Array]
ImageShape = tuple[int, ...]  # (height, width, channels)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DefenseProperties:
    """What prediction, attack and training may assume about a defense.

    The defaults describe a plain function, about which nothing is known. A defense overrides them
    with a `defense_properties` attribute, which must also be readable while its leaves are traced.

    Attributes:
        aggregation_rule: How `predict` combines samples by default: "mean" or "vote".
        abstains: Whether the rule "vote" is a hypothesis test that may abstain. If not, it is a
            plain plurality.
        is_identity: Whether it is known to return its input for every key, so that an attack can
            omit it. Any other defense is treated as random.
        requires_unit_range: Whether its input pixels must lie in [0, 1].
        preserves_shape: Whether its output is known to have the shape of its input.
        has_custom_code: Whether it calls user-defined functions. Their gradient rules must then be
            part of the key of a compilation cache.
        is_slow_to_trace: Whether an analysis of the network's memory should omit it. This requires
            that it preserves the shape and that its memory depends on the image size alone.
        check_for_scoring: Raises InputError unless a model can be scored with this defense on the
            given NHWC images.
        list_alternative_gradients: Returns, for an image shape, the values of `EoT(gradient=)` that
            the default attacks try besides the defense's gradient: "exact", "identity", both in
            that order, or neither. "identity" is usable only if the shape is preserved.
        share_chain: Returns the defense in which the given key selects one chain of transforms for
            all images. None if the defense has no chains.
        with_exact_gradient: Returns the defense that differentiates its transforms rather than
            their approximations. None if the defense has no gradient modes.
    """

    aggregation_rule: str = "mean"
    abstains: bool = True
    is_identity: bool = False
    requires_unit_range: bool = False
    preserves_shape: bool = False
    has_custom_code: bool = True
    is_slow_to_trace: bool = False
    check_for_scoring: Callable[[np.ndarray], None] = lambda images: None
    list_alternative_gradients: Callable[[ImageShape], tuple[str, ...]] = lambda _: ("identity",)
    share_chain: Callable[[jax.Array], Defense] | None = None
    with_exact_gradient: Callable[[], Defense] | None = None


_PLAIN_FUNCTION_PROPERTIES = DefenseProperties()
_NO_DEFENSE_PROPERTIES = DefenseProperties(
    abstains=False,
    is_identity=True,
    preserves_shape=True,
    has_custom_code=False,
    list_alternative_gradients=lambda _: (),
)


def get_defense_properties(defense: Defense | None) -> DefenseProperties:
    """Returns the properties that `defense` declares, or the defaults. None means no defense."""
    if defense is None:
        return _NO_DEFENSE_PROPERTIES
    declared = getattr(defense, "defense_properties", None)
    return declared if isinstance(declared, DefenseProperties) else _PLAIN_FUNCTION_PROPERTIES
