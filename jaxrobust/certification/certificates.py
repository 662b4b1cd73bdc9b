"""The public results of `certify`, with one entry for each image."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxrobust.certification.resolvable.bounds import NOISE_BY_COMPONENT, make_resolvable_problem
from jaxrobust.certification.resolvable.fixed_sample import evaluate_vote_count
from jaxrobust.certification.result import Certificate, Span, Status, VoteCount
from jaxrobust.defenses import Smoothing
from jaxrobust.errors import InputError
from jaxrobust.threats.threat import Threat


@dataclasses.dataclass(frozen=True, eq=False)
class Certificates:
    """What `certify` proved, with one entry for each image.

    All that one entry states is true together, except with probability at most alpha.

    Attributes:
        label: The smoothed classifier's class, or `ABSTAIN`.
        status: A `Status`.
        certified: Whether the label holds against the entire threat.
        certified_correct: Whether it does and is the true label; None without labels. Its mean is
            the certified accuracy.
        radius: The certified size of the threat's primary component, with the others at full size.
            That is the first in use of rotation, scaling, path, l2, blur, translation, brightness
            and contrast, except that clipped brightness and contrast precede l2. For scaling and
            contrast, the factors are 1 ± radius. Only with `method="fixed"` can it exceed the
            threat's range.
        interval: The minimum and maximum value of that component for which the label holds, with
            shape (images, 2); NaN for an abstention. For an asymmetric range it can extend beyond
            `radius`.
        forward_passes: The number of samples classified, including those that selected the class.
        votes: After `method="fixed"`, the counts, which certify other threats without new samples.
    """

    label: np.ndarray
    status: np.ndarray
    certified: np.ndarray
    certified_correct: np.ndarray | None
    radius: np.ndarray
    interval: np.ndarray
    forward_passes: np.ndarray
    votes: Votes | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Votes:
    """The vote counts of `certify(method="fixed")`.

    Attributes:
        counts: For each image, the selected class, its votes and the number of samples.
        labels: (images,) true classes, if they were given.
        smoothing: The noise of the samples.
        alpha: The permitted probability of a false statement about one image.
    """

    counts: list[VoteCount] = dataclasses.field(repr=False)
    labels: np.ndarray | None = dataclasses.field(repr=False)
    smoothing: Smoothing
    alpha: float

    def certify(self, threat: Threat) -> Certificates:
        """Returns the certificates against `threat`, without new samples.

        They all follow from one bound for each image, so α covers any number of threats together.
        """
        components = set(threat.parts) if isinstance(threat, Threat) else set()
        if not components or components - set(NOISE_BY_COMPONENT):
            raise InputError(
                f"Votes.certify takes a Threat of {', '.join(NOISE_BY_COMPONENT)}; got {threat!r}."
            )
        problem = make_resolvable_problem(threat, self.smoothing, self.alpha)
        span = Span.from_threat(threat)
        entries = [
            Certificate.from_outcome(span, count.label, evaluate_vote_count(problem, count))
            for count in self.counts
        ]
        return dataclasses.replace(stack_certificates(entries, self.labels), votes=self)


def stack_certificates(entries: Sequence[Certificate], labels: np.ndarray | None) -> Certificates:
    """Returns the fields of `entries` as arrays. `labels` holds their true classes, or is None."""
    label = np.array([entry.label for entry in entries], int)
    certified = np.array([entry.status == Status.CERTIFIED for entry in entries], bool)
    return Certificates(
        label=label,
        status=np.array([entry.status for entry in entries], object),
        certified=certified,
        certified_correct=None if labels is None else certified & (label == labels),
        radius=np.array([entry.radius for entry in entries], float),
        interval=np.array([entry.interval for entry in entries], float).reshape(-1, 2),
        forward_passes=np.array([entry.forward_passes for entry in entries], int),
    )
