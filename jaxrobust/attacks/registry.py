"""The named attacks. To add one, implement `AttackMethod` and add an entry to `ATTACKS`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrobust.attacks.ascent import Attack
from jaxrobust.attacks.base import MAX_STEPS, AttackMethod
from jaxrobust.attacks.estimators import MAX_SAMPLES, SPSA, EoT, Medoid
from jaxrobust.attacks.losses import Loss
from jaxrobust.attacks.multi_targeted import MultiTargeted
from jaxrobust.attacks.square import Square
from jaxrobust.attacks.updates import AggMo, Ascent, Auto
from jaxrobust.errors import InputError, check_choice
from jaxrobust.validation import check_count

type AttackSelection = str | AttackMethod | Sequence[str] | Mapping[str, AttackMethod]


def _make_aggmo_attack(signed: bool) -> Attack:
    """Returns the attack of Sitawarin et al. (ICML 2022)."""
    estimator = EoT(shared_chain=True)
    return Attack(Loss("linear", "logits"), estimator, AggMo(signed=signed), steps=1000)


def _make_annealed_attack(loss: Loss, gradient: str | None = None) -> Attack:
    """Returns an attack that weights all samples equally, and decays its steps to average noise."""
    estimator = EoT(normalise=True, gradient=gradient)
    return Attack(loss, estimator, AggMo(damping=(0.0, 0.9), decay=True), steps=100)


ATTACKS: Mapping[str, AttackMethod] = {
    # The projection of an oversized step uses the full L₂ budget even where pixels are clipped.
    "fgsm": Attack(update=Ascent(10.0), steps=1, random_start=False),
    "pgd": Attack(),
    "mot": Attack(estimator=Medoid()),
    "aggmo": _make_aggmo_attack(signed=False),
    "aggmo_signed": _make_aggmo_attack(signed=True),
    "apgd_ce": Attack(Loss("ce"), EoT(20), Auto(), steps=100),
    "apgd_dlr": Attack(Loss("dlr"), EoT(20), Auto(), steps=100),
    "spsa": Attack(Loss("linear"), SPSA(), AggMo(damping=(0.9,), decay=True), steps=100),
    "annealed_ce": _make_annealed_attack(Loss("ce")),
    "annealed_linear": _make_annealed_attack(Loss("linear", "logits")),
    "annealed_top5": _make_annealed_attack(Loss("top5", "logits")),
    "annealed_exact": _make_annealed_attack(Loss("ce"), "exact"),
    "annealed_identity": _make_annealed_attack(Loss("ce"), "identity"),
    "annealed_straight_through": _make_annealed_attack(Loss("ce"), "straight_through"),
    "multi_targeted": MultiTargeted(),
    "multi_targeted_straight_through": MultiTargeted(gradient="straight_through"),
    "multi_targeted_identity": MultiTargeted(gradient="identity"),
    "square": Square(),
}
GRADIENT_ATTACKS = {name: attack for name, attack in ATTACKS.items() if isinstance(attack, Attack)}
FALLBACK = "spsa"  # For images that have no usable gradient.

# The names of the candidates that a result can have in addition to those of its attacks.
CLEAN, NOISE, ONE_STEP, HALF_LENGTH = BASELINES = ("clean", "noise", "one_step", "half_length")


def resolve_attacks(selection: AttackSelection) -> dict[str, AttackMethod]:
    """Returns the attacks by name.

    Args:
        selection: One or several names in `ATTACKS`, one attack, or a mapping of names to attacks.
    """
    if isinstance(selection, AttackMethod):
        selection = {"attack": selection}
    if isinstance(selection, str):
        selection = [selection]
    if isinstance(selection, Sequence) and all(isinstance(name, str) for name in selection):
        selection = {name: ATTACKS[check_choice("attacks", name, ATTACKS)] for name in selection}
    if not selection or not isinstance(selection, Mapping):
        raise InputError(
            "attacks must be names, an attack (an Attack, or a frozen dataclass with steps, "
            f"samples, init and step) or a dict of attacks, got {selection!r}.",
            parameter="attacks",
        )
    for name, attack in selection.items():
        _check_named_attack(name, attack)
    return dict(selection)


def resize_attack[Method: AttackMethod](
    attack: Method, steps: int | None, eot_samples: int | None
) -> Method:
    """Returns `attack` with other step and sample counts. None leaves a count unchanged.

    Args:
        attack: The attack.
        steps: The number of steps. A single-step attack, such as FGSM, ignores it.
        eot_samples: The number of samples for each gradient, if the attack uses `EoT`.
    """
    changes: dict[str, Any] = {}
    if steps is not None and attack.steps > 1:
        changes["steps"] = steps
    if eot_samples is not None and isinstance(attack, Attack) and isinstance(attack.estimator, EoT):
        changes["estimator"] = dataclasses.replace(attack.estimator, samples=eot_samples)
    return dataclasses.replace(attack, **changes)  # type: ignore[type-var]


def _check_named_attack(name: object, attack: object) -> None:
    if not isinstance(name, str) or name in BASELINES:
        raise InputError(
            f"The keys of attacks must be strings other than {', '.join(BASELINES)}; got {name!r}.",
            parameter="attacks",
        )
    if not (
        isinstance(attack, AttackMethod) and "steps" in getattr(attack, "__dataclass_fields__", ())
    ):
        raise InputError(
            f"attacks[{name!r}] must be an Attack, or a frozen dataclass with the field steps, the "
            f"attribute samples and the methods init and step; got {attack!r}.",
            parameter="attacks",
        )
    try:
        hash(attack)
    except TypeError as error:
        raise InputError(
            f"attacks[{name!r}] must be a frozen dataclass with hashable fields ({error}).",
            parameter="attacks",
        ) from error
    check_count(f"attacks[{name!r}].steps", attack.steps, high=MAX_STEPS)
    check_count(f"attacks[{name!r}].samples", attack.samples, high=MAX_SAMPLES)
