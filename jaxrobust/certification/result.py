"""The records of one image's certification, from its selected class to its certificate."""

import enum
import math
from typing import NamedTuple, Self

import numpy as np

from jaxrobust.sampling.aggregation import ABSTAIN
from jaxrobust.threats.threat import Threat

SELECTION_SAMPLE_COUNT = 100

# A threat's primary component is the first of these that it has.
_PRECEDENCE = (
    "rotation",
    "scaling",
    "path",
    "l2",
    "blur",
    "translation",
    "brightness",
    "contrast",
    "linf",
)


class Status(enum.StrEnum):
    """How the certification of one image ended. Only CERTIFIED covers the entire threat."""

    CERTIFIED = "certified"
    LOW_VOTES = "low_votes"
    OUT_OF_DRAWS = "out_of_draws"
    ABSTAINED = "abstained"

    @property
    def message(self) -> str:
        """What the status means, and which change could improve it."""
        return _STATUS_MESSAGES[self]


_STATUS_MESSAGES = {
    Status.CERTIFIED: "The label holds against the entire threat.",
    Status.LOW_VOTES: "The label holds within the radius. Beyond it the class has too few votes: "
    "train on a wider range, or shrink the threat.",
    Status.OUT_OF_DRAWS: "The label holds within the radius. The rest was estimated to exceed the "
    "budget: raise max_draws or, for the anchors method, Anchors.count. A retry adds to alpha.",
    Status.ABSTAINED: "Nothing is claimed: no class was proved even at a radius of 0. "
    "Check that the model was trained with this smoothing, or raise max_draws.",
}


class SelectedClass(NamedTuple):
    """The class to certify, from `SELECTION_SAMPLE_COUNT` samples that the test never uses.

    Attributes:
        label: The class with the most votes.
        success_rate: The estimated probability of that class, with add-one smoothing.
    """

    label: int
    success_rate: float

    @classmethod
    def from_counts(cls, counts: np.ndarray) -> Self:
        """Returns the most frequent class, given the votes for each class, shaped (classes,)."""
        label = int(counts.argmax())
        return cls(label, (int(counts[label]) + 1) / (SELECTION_SAMPLE_COUNT + 2))

    @property
    def has_votes(self) -> bool:
        """Whether any selection sample had a vote. One with NaN logits has none."""
        return self.failure_count < SELECTION_SAMPLE_COUNT

    @property
    def failure_count(self) -> int:
        """The number of selection samples that did not vote for `label`."""
        return max(round((1 - self.success_rate) * (SELECTION_SAMPLE_COUNT + 2)) - 1, 0)


class VoteCount(NamedTuple):
    """The `successes` of the class `label` among a fixed number of samples, `draws`."""

    label: int
    successes: int
    draws: int


def get_primary_component(threat: Threat) -> str:
    """Returns the name of the component of `threat` that a radius measures."""
    components = set(threat.parts)
    if threat.clips_transformation:
        # The path method certifies clipped brightness and contrast, with `l2` at its full size.
        components.discard("l2")
    return next(name for name in _PRECEDENCE if name in components)


class Span(NamedTuple):
    """The range of a threat's primary component, in that component's units.

    Attributes:
        low: The minimum value. For scaling and contrast the values are factors.
        high: The maximum value.
        identity: The value that changes nothing.
        radius: The largest radius that lies within the range.
        is_magnitude: Whether the component is a norm or a variance, and so cannot be negative.
        clips_above: Whether a value above `high` would be clipped, although none in the range is.
    """

    low: float
    high: float
    identity: float
    radius: float
    is_magnitude: bool = False
    clips_above: bool = False

    @classmethod
    def from_threat(cls, threat: Threat) -> Self:
        """Returns the range of `get_primary_component(threat)`."""
        component = get_primary_component(threat)
        low, high = threat.range(component)
        if component in ("l2", "linf", "blur", "translation"):
            return cls(0.0, high, 0.0, high, is_magnitude=True)
        radius = min(abs(low), high)
        if component == "path" and threat.path:
            return cls(threat.path.low, threat.path.high, threat.path.identity, radius)
        if component in ("scaling", "contrast"):
            clips_above = component == "contrast" and threat.clip and not high
            min_factor = round(1 + low, 15)
            max_factor = round(1 + high, 15)
            return cls(min_factor, max_factor, 1.0, radius, clips_above=clips_above)
        return cls(low, high, 0.0, radius)

    @property
    def max_distance(self) -> float:
        """The distance from the identity to the farther end."""
        return max(self.identity - self.low, self.high - self.identity)


class MethodOutcome(NamedTuple):
    """What a method proved for the selected class.

    Distances are from the identity, in the units of the threat's primary component.

    Attributes:
        min_uncertified_distance: Every attack at a smaller distance is certified. It is infinite
            if the entire threat is, and 0 for an abstention unless `certified_distance` is set.
        sample_count: The samples of the test, without those that selected the class.
        has_low_votes: Whether the vote rate, and not the budget, limited the result.
        certified_distance: If set, every attack up to and including this distance is certified.
        votes: The count of a fixed-sample test. With it, `certified_distance` also holds outside
            the threat's range.
    """

    min_uncertified_distance: float
    sample_count: int
    has_low_votes: bool
    certified_distance: float | None = None
    votes: VoteCount | None = None


class Certificate(NamedTuple):
    """One image's entry of `Certificates`, which describes the fields."""

    label: int
    status: Status
    radius: float
    interval: tuple[float, float]
    forward_passes: int
    votes: VoteCount | None = None

    @classmethod
    def from_outcome(
        cls,
        span: Span,
        label: int,
        outcome: MethodOutcome,
        selection_sample_count: int = SELECTION_SAMPLE_COUNT,
    ) -> Self:
        """Returns the certificate that follows from `outcome`.

        Args:
            span: The range of the threat's primary component.
            label: The class that was tested.
            outcome: What the method proved for it.
            selection_sample_count: The forward passes that preceded the test.
        """
        forward_passes = outcome.sample_count + selection_sample_count
        if outcome.min_uncertified_distance == 0 and outcome.certified_distance is None:
            interval = math.nan, math.nan
            return cls(ABSTAIN, Status.ABSTAINED, 0.0, interval, forward_passes, outcome.votes)
        if outcome.min_uncertified_distance == math.inf:
            status = Status.CERTIFIED
        else:
            status = Status.LOW_VOTES if outcome.has_low_votes else Status.OUT_OF_DRAWS
        certified_distance = outcome.certified_distance or 0.0
        # Rounded down, so that the ends of the interval are proved too.
        distance = max(float(outcome.min_uncertified_distance) - 1e-9, certified_distance)
        low = max(span.low, span.identity - distance)
        high = min(span.high, span.identity + distance)
        radius = min(distance, span.radius)
        if outcome.votes and not span.is_magnitude:
            low = min(low, span.identity - certified_distance)
        if outcome.votes and not span.clips_above:
            high = max(high, span.identity + certified_distance)
            radius = max(radius, certified_distance)
        return cls(label, status, radius, (low, high), forward_passes, outcome.votes)
