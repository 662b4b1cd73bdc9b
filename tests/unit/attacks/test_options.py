"""`AttackOptions`: defaults and validation. Nothing here is compiled."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxrobust import Barrage, InputError, Smoothing, Threat
from jaxrobust.attacks import ATTACKS, SEARCHES, Attack
from jaxrobust.attacks.options import AttackOptions
from tests.unit.attacks.toy_attacks import RandomSearch

IMAGES = np.zeros((1, 32, 32, 3), np.float32)
ROTATION = Threat(rotation=5)


def make_options(**options):
    return AttackOptions(**{"images": IMAGES, "threat": Threat(linf=0.1)} | options)


def add_noise(key, image):
    return image + jax.random.normal(key)


@dataclasses.dataclass
class MutableAttack:
    steps: int = 1
    samples = 1
    init = RandomSearch.init
    step = RandomSearch.step


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "apgd_ce apgd_dlr annealed_linear annealed_top5"),
        ({"defense": Barrage(0), "targeted": True}, "apgd_ce apgd_dlr annealed_linear"),
        ({"defense": Smoothing(pixel=0.1)}, "annealed_ce annealed_linear annealed_top5"),
        (
            {"defense": Barrage(1, gradient="identity"), "targeted": True},
            "annealed_ce annealed_linear annealed_exact",
        ),
        (
            {"defense": lambda _, x: x, "targeted": True},
            "annealed_ce annealed_linear annealed_identity",
        ),
        ({"defense": lambda _, x: x[:, 1:], "targeted": True}, "annealed_ce annealed_linear"),
    ],
)
def test_default_pixel_attacks_depend_on_defense_and_targets(options, expected):
    assert list(make_options(**options).pixel_attacks) == expected.split()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {},
            "multi_targeted annealed_straight_through multi_targeted_straight_through square spsa",
        ),
        ({"targeted": True}, "annealed_straight_through square spsa"),
        ({"defense": Smoothing(pixel=0.1)}, "annealed_straight_through spsa"),
        ({"defense": Barrage(1)}, "annealed_straight_through spsa"),
        ({"defense": jax.vmap(add_noise)}, "annealed_straight_through spsa"),
        (
            {"defense": jax.jit(lambda _, x: x)},
            "multi_targeted annealed_straight_through multi_targeted_straight_through "
            "multi_targeted_identity square spsa",
        ),
        ({"attacks": "pgd"}, ""),
    ],
)
def test_follow_ups_depend_on_randomness_of_defense(options, expected):
    assert list(make_options(**options).follow_ups) == expected.split()


def test_follow_ups_of_random_defense_need_gradient_failure():
    follow_ups = make_options(defense=Smoothing(pixel=0.1)).follow_ups
    assert all(follow_up.needs_gradient_failure for follow_up in follow_ups.values())


def test_steps_scale_query_count_of_square_only_within_default():
    assert make_options(steps=4).follow_ups["square"].attack.steps == 200
    assert make_options(steps=4, attacks="square").pixel_attacks["square"].steps == 4


def test_fallback_is_set_only_for_default_attacks():
    assert make_options().fallback is not None
    assert make_options(attacks="pgd").fallback is None


def test_steps_and_eot_samples_apply_to_each_attack_that_has_them():
    options = make_options(
        defense=Smoothing(pixel=0.1), attacks=["fgsm", "pgd", "spsa"], steps=7, eot_samples=3
    )
    counts = [(attack.steps, attack.samples) for attack in options.pixel_attacks.values()]
    assert counts == [(1, 3), (7, 3), (7, 32)]


def test_estimator_variants_are_equal_without_defense():
    attacks = make_options(attacks=list(ATTACKS)).pixel_attacks
    assert attacks["mot"] == attacks["pgd"]
    assert attacks["annealed_exact"] == attacks["annealed_identity"] == attacks["annealed_ce"]


def test_default_searches_include_all_for_differentiable_threat():
    searches = make_options(threat=ROTATION, restarts=2).parameter_searches
    assert tuple(searches) == SEARCHES
    assert [search.attempts for search in searches.values()] == [2000, 200, 200, 2000, 2000]


def test_default_searches_omit_pgd_and_top5_for_targeted_translation():
    searches = make_options(threat=Threat(translation=2), targeted=True).parameter_searches
    assert list(searches) == ["random", "random_plus", "grid"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threat": 8 / 255}, "must be a Threat"),
        ({"threat": Threat(linf=0.1, l2=1)}, "either linf or l2"),
        ({"defense": "barrage"}, "defense must be callable"),
        ({"attacks": "pdg"}, "one of fgsm, pgd"),
        ({"attacks": []}, "attacks must be"),
        ({"attacks": {"clean": Attack()}}, "other than clean"),
        ({"attacks": {"custom": len}}, "methods init and step"),
        ({"attacks": MutableAttack()}, "frozen dataclass"),
        ({"attacks": RandomSearch(steps=0)}, r"\.steps must be between 1"),
        ({"steps": 0}, "steps must be between 1"),
        ({"eot_samples": 10**7}, "eot_samples must be between"),
        ({"restarts": 1.5}, "restarts must be"),
        ({"attempts": 5}, "Use restarts"),
        ({"defense": Smoothing(pixel=0.02), "samples": 5}, "at least 11"),
        ({"defense": Barrage(1).share_chain(jax.random.key(0))}, "chain_key must be None"),
        ({"threat": Threat(rotation=5, linf=0.1)}, "but not linf"),
        ({"threat": ROTATION, "attacks": "fgsm"}, "one of random, random_plus"),
        ({"threat": ROTATION, "attacks": Attack()}, "must be names from random"),
        ({"threat": ROTATION, "attempts": 10**5, "restarts": 2}, "attempts times restarts"),
        ({"threat": Threat(translation=2), "attacks": "pgd"}, "no gradient"),
        ({"threat": Threat(brightness=0.1, clip=False), "defense": Barrage(1)}, "Use clip=True"),
    ],
)
def test_options_raise_input_error_for_invalid_argument(options, message):
    with pytest.raises(InputError, match=message):
        make_options(**options)
