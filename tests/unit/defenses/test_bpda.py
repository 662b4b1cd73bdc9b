"""The values, gradients and properties of `bpda`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrobust import Barrage, InputError, Smoothing, Threat, attack
from jaxrobust.defenses.bpda import bpda
from jaxrobust.interfaces import get_defense_properties
from tests.unit.defenses.helpers import IMAGE_SHAPE


def test_composed_bpda_differentiates_each_surrogate_at_its_input(key):
    halve = bpda(lambda _, x: jnp.round(1e6 * x / 2) / 1e6, lambda _, x: x / 2)
    square = bpda(lambda _, x: jnp.round(1e6 * x**2) / 1e6, lambda _, x: x**2)
    value, gradient = jax.jit(jax.value_and_grad(lambda x: square(key, halve(key, x))))(0.8)
    assert (value, gradient) == pytest.approx((0.16, 0.4))


def test_bpda_passes_same_key_to_defense_and_surrogate(key):
    def scale_randomly(key, value):
        return value * jax.random.uniform(key)

    defense = bpda(scale_randomly, scale_randomly)
    value, gradient = jax.jit(jax.value_and_grad(lambda x: defense(key, x)))(1.0)
    assert value == gradient


def test_bpda_raises_input_error_if_surrogate_has_other_output_shape(key):
    with pytest.raises(InputError, match="surrogate with the defense's output shape"):
        bpda(lambda _, x: x[:1])(key, np.ones(2))


@pytest.mark.parametrize(
    ("defense", "expected"), [(Smoothing(), ("vote", True)), (Barrage(), ("mean", False))]
)
def test_bpda_keeps_aggregation_of_defense(defense, expected):
    properties = get_defense_properties(bpda(defense))
    assert (properties.aggregation_rule, properties.abstains) == expected


def test_bpda_keeps_scoring_check_of_barrage(key):
    properties = get_defense_properties(bpda(Barrage().share_chain(key)))
    with pytest.raises(InputError, match="chain_key must be None"):
        properties.check_for_scoring(np.zeros((1, *IMAGE_SHAPE), np.float32))


def test_attack_raises_input_error_for_unclipped_threat_with_bpda_of_barrage(key):
    images = np.zeros((1, *IMAGE_SHAPE), np.float32)
    threat = Threat(brightness=0.2, clip=False)
    with pytest.raises(InputError, match=r"\[0, 1\]"):
        attack(jnp.ravel, images, [0], threat=threat, defense=bpda(Barrage()), key=key)


def test_bpda_sets_chain_key_of_barrage(key):
    defense = get_defense_properties(bpda(Barrage())).share_chain(key)
    assert defense.defense.chain_key == key
    assert defense.surrogate is None


def test_bpda_sets_chain_key_of_both_passes_if_surrogate_is_barrage(key):
    defense = get_defense_properties(bpda(Barrage(backend="host"), Barrage())).share_chain(key)
    assert defense.defense.chain_key == defense.surrogate.chain_key == key


def test_bpda_has_no_chain_key_if_surrogate_is_plain_function():
    properties = get_defense_properties(bpda(Barrage(), lambda keys, images: images))
    assert properties.share_chain is None


@pytest.mark.parametrize(
    ("defense", "expected"),
    [(bpda(Smoothing()), False), (bpda(jnp.add), True), (bpda(Smoothing(), jnp.add), True)],
)
def test_bpda_has_custom_code_if_defense_or_surrogate_has(defense, expected):
    assert get_defense_properties(defense).has_custom_code == expected
