"""The options of `attack`, validated and resolved to the attacks that will run."""

import copy
import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxrobust.attacks.ascent import Attack
from jaxrobust.attacks.base import MAX_STEPS, AttackMethod
from jaxrobust.attacks.constraints import get_norm_and_radius
from jaxrobust.attacks.defaults import (
    FollowUp,
    is_deterministic_defense,
    list_default_attacks,
    make_follow_ups,
    scale_query_count,
)
from jaxrobust.attacks.estimators import MAX_SAMPLES, EoT
from jaxrobust.attacks.parameter_search import LOCAL_SEARCHES, SEARCHES, ParameterSearch
from jaxrobust.attacks.registry import (
    ATTACKS,
    FALLBACK,
    AttackSelection,
    resize_attack,
    resolve_attacks,
)
from jaxrobust.errors import InputError, check_choice
from jaxrobust.interfaces import Defense, get_defense_properties
from jaxrobust.runtime.batching import ceil_div
from jaxrobust.sampling.ensemble import MAX_RANKED_SAMPLES, Ensemble
from jaxrobust.threats.threat import Threat, check_translation
from jaxrobust.validation import check_count

_MAX_ATTEMPTS = 100_000
_OPTIONAL_COUNT_LIMITS = {
    "steps": MAX_STEPS,
    "eot_samples": MAX_SAMPLES,
    "samples": MAX_RANKED_SAMPLES,
    "repeats": 100_000,
}
_RANGE_CHANGING_COMPONENTS = {"brightness", "contrast", "blur", "l2"}  # Can exceed [0, 1].


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class AttackOptions:
    """Everything but the model, the key and the data that determines what `attack` returns.

    The constructor validates its arguments, which are those of `attack`, and compiles nothing.
    It reads only the first of `images`, and replaces a `defense` that is the identity by None.

    Attributes:
        targeted: Whether the images have target classes.
        image_shape: (height, width, channels).
        ensemble: How the samples of one prediction are aggregated.
        repeat_count: The number of predictions of each candidate.
        pixel_attacks: By name, the attacks on every image. Empty if `searches_parameters`.
        fallback: The attack for images on which no pixel attack gets a usable gradient, if any.
        follow_ups: By name and in order, the default's attacks on the images that remain correct.
        is_deterministic: Whether the defense is known to be. It is set only with `follow_ups`.
        parameter_searches: By name, the searches on every image, if `searches_parameters`.
    """

    images: dataclasses.InitVar[np.ndarray]
    threat: Threat
    defense: Defense | None = None
    attacks: AttackSelection | None = None
    attempts: int | None = None
    steps: int | None = None
    eot_samples: int | None = None
    restarts: int = 1
    targeted: bool = False
    samples: int | None = None
    rule: str | None = None
    alpha: float = 0.001
    repeats: int | None = None
    checks: bool = True
    chunk_size: int | None = None

    image_shape: tuple[int, ...] = dataclasses.field(init=False)
    ensemble: Ensemble = dataclasses.field(init=False)
    repeat_count: int = dataclasses.field(init=False)
    pixel_attacks: dict[str, AttackMethod] = dataclasses.field(init=False, default_factory=dict)
    fallback: AttackMethod | None = dataclasses.field(init=False, default=None)
    follow_ups: dict[str, FollowUp] = dataclasses.field(init=False, default_factory=dict)
    is_deterministic: bool = dataclasses.field(init=False, default=False)
    parameter_searches: dict[str, ParameterSearch] = dataclasses.field(
        init=False, default_factory=dict
    )

    def __post_init__(self, images: np.ndarray) -> None:
        if not (self.defense is None or callable(self.defense)):
            raise InputError(
                f"defense must be callable, got {type(self.defense).__name__}.", parameter="defense"
            )
        properties = get_defense_properties(self.defense)
        properties.check_for_scoring(images[:1])

        fields = vars(self)
        fields["image_shape"] = images.shape[1:]
        fields["restarts"] = check_count("restarts", self.restarts, high=10_000)
        for name, limit in _OPTIONAL_COUNT_LIMITS.items():
            if fields[name] is not None:
                fields[name] = check_count(name, fields[name], high=limit)

        fields["ensemble"] = Ensemble.from_defense(
            self.defense, self.samples, self.rule, self.alpha
        )
        fields["repeat_count"] = self.repeats or max(min(200 // self.ensemble.samples, 40), 1)
        if properties.is_identity:  # All samples are equal.
            fields.update(defense=None, ensemble=Ensemble(1, "mean", None), repeat_count=1)

        if self.searches_parameters:
            _check_parameter_threat(self.threat, self.defense)
            fields["parameter_searches"] = _resolve_parameter_searches(self)
        else:
            fields["pixel_attacks"] = _resolve_pixel_attacks(self)
            if self.attacks is None:
                fields["fallback"] = _adapt_attack(ATTACKS[FALLBACK], self)
                fields["is_deterministic"] = is_deterministic_defense(
                    self.defense, self.image_shape
                )
                fields["follow_ups"] = _resolve_follow_ups(self)

    def remove_follow_ups(self) -> AttackOptions:
        """Returns a copy without `follow_ups`, which is the default of release 0.2.0."""
        options = copy.copy(self)
        vars(options)["follow_ups"] = {}
        return options

    @property
    def searches_parameters(self) -> bool:
        """Whether the threat transforms the image, and is not only a ball in pixel space."""
        return isinstance(self.threat, Threat) and bool(set(self.threat.parts) - {"linf", "l2"})


def _resolve_pixel_attacks(options: AttackOptions) -> dict[str, AttackMethod]:
    get_norm_and_radius(options.threat)  # Validates the threat.
    if options.attempts is not None:
        raise InputError(
            f"attempts applies only to a threat that transforms the image, not to "
            f"{options.threat}. Use restarts.",
            parameter="restarts",
        )
    selection = options.attacks
    if selection is None:
        selection = list_default_attacks(options.defense, options.image_shape, options.targeted)
    return {name: _adapt_attack(x, options) for name, x in resolve_attacks(selection).items()}


def _adapt_attack(attack: AttackMethod, options: AttackOptions) -> AttackMethod:
    """Returns `attack` with the step and sample counts of `options`."""
    attack = resize_attack(attack, options.steps, options.eot_samples)
    if options.defense is None and isinstance(attack, Attack) and isinstance(attack.estimator, EoT):
        # The other gradient modes concern only the defense.
        gradient = "straight_through" if attack.estimator.gradient == "straight_through" else None
        estimator = EoT(1, gradient=gradient, normalise=attack.estimator.normalise)
        return dataclasses.replace(attack, estimator=estimator)
    return attack


def _resolve_follow_ups(options: AttackOptions) -> dict[str, FollowUp]:
    follow_ups = make_follow_ups(
        options.defense, options.image_shape, options.targeted, options.is_deterministic
    )
    for name, follow_up in follow_ups.items():
        attack = _adapt_attack(follow_up.attack, options)
        if options.steps is not None:
            attack = scale_query_count(attack)
        follow_ups[name] = follow_up._replace(attack=attack)
    return follow_ups


def _check_parameter_threat(threat: Threat, defense: Defense | None) -> None:
    if threat.linf:
        raise InputError(
            f"threat can combine a transformation with l2, but not linf; got {threat}.",
            parameter="threat",
        )
    check_translation(threat)
    can_exceed_range = not threat.clip and _RANGE_CHANGING_COMPONENTS & set(threat.parts)
    if can_exceed_range and get_defense_properties(defense).requires_unit_range:
        raise InputError(
            f"defense requires images in [0, 1], and {threat} can exceed that range. "
            "Use clip=True.",
            parameter="threat",
        )


def _resolve_parameter_searches(options: AttackOptions) -> dict[str, ParameterSearch]:
    names = _list_search_names(options)
    default_attempts = 1000 if options.defense is None else 100
    attempts = default_attempts if options.attempts is None else options.attempts
    total_attempts = check_count("attempts", attempts) * options.restarts
    check_count("attempts times restarts", total_attempts, high=_MAX_ATTEMPTS)
    return {
        name: ParameterSearch(
            name,
            attempts=ceil_div(total_attempts, 10) if name in LOCAL_SEARCHES else total_attempts,
            samples=1 if options.defense is None else options.eot_samples or 10,
            steps=options.steps or 10,
        )
        for name in names
    }


def _list_search_names(options: AttackOptions) -> list[str]:
    threat = options.threat
    is_differentiable = bool(set(threat.parts) - {"translation", "l2"})
    if options.attacks is None:
        is_applicable = {"pgd": is_differentiable, "grid_top5": not options.targeted}
        return [name for name in SEARCHES if is_applicable.get(name, True)]
    names = [options.attacks] if isinstance(options.attacks, str) else options.attacks
    if not names or not isinstance(names, Sequence):
        raise InputError(
            f"For {threat}, attacks must be names from {', '.join(SEARCHES)}; got {names!r}.",
            parameter="attacks",
        )
    if "pgd" in names and not is_differentiable:
        raise InputError(
            "attacks includes pgd, but a translation by integer offsets has no gradient. "
            "Use grid or random.",
            parameter="attacks",
        )
    return [check_choice(f"For {threat}, each name in attacks", name, SEARCHES) for name in names]
