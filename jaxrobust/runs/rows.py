"""The types of the per-image rows that the scoring stages store. At run time they are plain dicts.

The keys are stored, so they cannot be renamed. A row's type follows from its stage.
"""

from typing import Literal, NotRequired, TypedDict

from jaxrobust.runs.schema import Json


class ImageRow(TypedDict):
    """The keys that the rows of all stages have."""

    id: int
    true_label: int


class StoredVotes(TypedDict):
    """The number of `successes`, which are votes for `label`, among `draws` samples."""

    label: int
    successes: int
    draws: int


class CertifyRow(ImageRow):
    """A row of the stage "certify".

    Attributes:
        label: The predicted class, or None for an abstention.
        status: The value of a `Status`.
        certified: Whether `label` is certified for the full threat.
        certified_correct: Whether it also equals `true_label`.
        radius: The certified distance from the identity, in the units of the primary component.
        interval: The certified [low, high] of that component, or None for an abstention.
        forward_passes: The number of samples used.
        votes: Only for the method "fixed".
    """

    label: int | None
    status: str
    certified: bool
    certified_correct: bool
    radius: float
    interval: list[float] | None
    forward_passes: int
    votes: NotRequired[StoredVotes]


class EvaluateRow(ImageRow):
    """A row of the stage "evaluate".

    Attributes:
        k: The barrage lengths, or [None] for another defense.
        samples: The ensemble sizes.
        label: The predicted class, indexed by rule, index into `k` and index into `samples`.
        rank: The true class's rank from 1, indexed likewise. None if there is no prediction.
    """

    k: list[int | None]
    samples: list[int]
    label: dict[str, list[list[int | None]]]
    rank: dict[str, list[list[int | None]]]


class CorruptionsRow(ImageRow):
    """A row of the stage "corruptions". `label` is each corruption's prediction, or None."""

    label: dict[str, int | None]


class StoredEnsemble(TypedDict):
    """The fields of the `Ensemble` that scored an attack."""

    samples: int
    rule: str
    alpha: float | None
    max_samples: int | None


class AttackSetting(TypedDict):
    """The contents of `attack/N/setting.json`: one combination of a sweep's values.

    Attributes:
        budget: The radius in `norm`, in pixel units.
        steps: As configured, or None for the default. Likewise `eot_samples` and `samples`.
        default: Whether the default suite ran, in place of named attacks.
        attacks: By attack name, [steps or points, samples for each].
        definitions: The results of `schema.encode_attack`.
        follow_ups: The name, condition and definition of each of the default's follow-ups. The
            default of release 0.2.0 had none.
        checks: Only for an attack in pixel space.
        threat: Only for a search over transformation parameters.
        smoothing: This, `defense` or `barrage` is the result of `encode_defense`.
        k: Only with `barrage`, as are `alone`, `gradient` and `surrogates`.
        alone: The name of the barrage's only transform, if it is restricted to one.
        surrogates: A hash of the weights of the surrogates in use.
    """

    seed: int
    norm: Literal["linf", "l2"]
    budget: float
    steps: int | None
    eot_samples: int | None
    samples: int | None
    default: bool
    restarts: int
    targeted: bool
    ensemble: StoredEnsemble
    repeats: int
    attacks: dict[str, list[int]]
    definitions: list[Json]
    follow_ups: NotRequired[list[Json]]
    checks: NotRequired[bool]
    threat: NotRequired[Json]
    smoothing: NotRequired[Json]
    defense: NotRequired[Json]
    barrage: NotRequired[Json]
    k: NotRequired[int]
    alone: NotRequired[str | None]
    gradient: NotRequired[str]
    surrogates: NotRequired[str | None]


class AttackRow(ImageRow):
    """A row of the stage "attack": a row of `AttackResult`, and two keys added on reading.

    Attributes:
        folder: The directory of its setting, relative to the run directory.
        setting: The contents of that directory's `setting.json`.
    """

    target: int | None
    chosen: str
    chosen_top5: str
    top1: float
    top5: float
    success: float
    abstained: float
    scores: dict[str, dict[str, float]]
    attacks: dict[str, Json]
    parameters: NotRequired[Json]
    gradient_failure: NotRequired[str]
    skipped: NotRequired[list[str]]
    folder: str
    setting: AttackSetting


class SurrogateErrors(TypedDict):
    """The contents of a surrogate's `held_out.json`.

    Attributes:
        images: The number of held-out images.
        surrogate: The surrogate's root mean square error on them, in pixel units.
        identity: The error of the identity function.
    """

    images: int
    surrogate: float
    identity: float
