"""The properties that defenses declare."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrobust import Barrage, Smoothing, Transform
from jaxrobust.interfaces import DefenseProperties, get_defense_properties

IMAGE_SHAPE = (4, 4, 3)
DEVICE_TRANSFORM = Transform("square", jnp.square)
HOST_TRANSFORM = Transform("square", host=np.square)


def test_get_defense_properties_assumes_nothing_about_plain_function():
    properties = get_defense_properties(lambda keys, images: images)
    assert properties == DefenseProperties()
    assert properties.has_custom_code
    assert not properties.is_identity
    properties.check_for_scoring(np.full((1, *IMAGE_SHAPE), 5.0))


def test_get_defense_properties_returns_declared_record():
    @dataclasses.dataclass
    class VotingDefense:
        defense_properties: DefenseProperties

    declared = DefenseProperties(aggregation_rule="vote")
    assert get_defense_properties(VotingDefense(declared)) is declared


@pytest.mark.parametrize(
    ("defense", "expected"),
    [(None, True), (Barrage(0), True), (Barrage((0, 1)), False), (Smoothing(pixel=0.1), False)],
)
def test_is_identity_holds_only_without_transforms(defense, expected):
    assert get_defense_properties(defense).is_identity == expected


def test_is_identity_is_false_for_traced_barrage():
    assert not jax.jit(lambda barrage: get_defense_properties(barrage).is_identity)(Barrage(0))


@pytest.mark.parametrize(
    ("defense", "expected"),
    [
        (None, False),
        (Smoothing(), False),
        (Barrage(), False),
        (Barrage(extra=DEVICE_TRANSFORM), True),
    ],
)
def test_has_custom_code_is_false_for_builtin_defense(defense, expected):
    assert get_defense_properties(defense).has_custom_code == expected


@pytest.mark.parametrize(
    ("defense", "expected"),
    [
        (None, ()),
        (Smoothing(), ()),
        (jnp.add, ("identity",)),
        (Barrage(), ()),
        (Barrage(gradient="identity"), ("exact",)),
        (Barrage(extra=DEVICE_TRANSFORM), ("identity",)),
        (Barrage(extra=HOST_TRANSFORM, gradient="identity"), ()),
    ],
)
def test_list_alternative_gradients_returns_usable_modes(defense, expected):
    assert get_defense_properties(defense).list_alternative_gradients(IMAGE_SHAPE) == expected
