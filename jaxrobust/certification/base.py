"""The interface of a certification method.

To add a method, subclass `PerImageMethod` (or `CertificationMethod`, to control the scheduling) in
a new module, and add one line to `registry.METHODS`.
"""

import abc
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxrobust.certification.result import (
    SELECTION_SAMPLE_COUNT,
    Certificate,
    MethodOutcome,
    SelectedClass,
    Span,
)
from jaxrobust.defenses import Smoothing
from jaxrobust.runtime.rng import RngStream
from jaxrobust.sampling.aggregation import count_class_votes
from jaxrobust.sampling.forward import ForwardExecutor
from jaxrobust.sampling.scheduler import Job, SampleRequest, run_jobs
from jaxrobust.threats.threat import Threat

# `ForwardExecutor`, with the model, key, image shape and chunk size already bound.
type ExecutorFactory = Callable[..., ForwardExecutor]

SELECTION_REQUEST = SampleRequest(RngStream.SELECT, 0, SELECTION_SAMPLE_COUNT)


class Request(NamedTuple):
    """The arguments of `certify` that define what is proved, and how.

    Attributes:
        threat: The attacks to cover.
        smoothing: The noise of the smoothed classifier. It is None only for a method whose
            `requires_smoothing` is False.
        alpha: The permitted probability of a false statement about one image.
        image_shape: (height, width, channels).
        method: The method's key in `registry.METHODS`.
        max_draws: The sample budget, or None for the method's default. The method validates it.
        options: The object that was passed as `method`, such as an `Anchors`; None for a name.
    """

    threat: Threat
    smoothing: Smoothing | None
    alpha: float
    image_shape: tuple[int, ...]
    method: str
    max_draws: int | None
    options: Any


class CertificationMethod(abc.ABC):
    """A procedure that certifies images against the threats that it supports.

    `registry.make_method` calls `supports` and then the constructor. The constructor raises
    InputError if the request's smoothing or budget cannot give a certificate, and does no device
    work. `api.Certifier` then calls `prepare` once, and `run` for any number of image arrays.

    Attributes:
        requires_smoothing: Whether `smoothing=None` rules the method out.
        request: What to prove.
        span: The range of the threat's primary component, which a radius measures.
    """

    requires_smoothing: ClassVar[bool] = True

    def __init__(self, request: Request) -> None:
        self.request = request
        self.span = Span.from_threat(request.threat)

    @staticmethod
    @abc.abstractmethod
    def supports(threat: Threat) -> bool:
        """Returns whether the method applies to this combination of threat components."""

    def prepare(self, make_executor: ExecutorFactory, image_count: int | None) -> ForwardExecutor:
        """Compiles the method's device programs, and returns the executor of its samples.

        The default executor classifies the clean image under the smoothing noise.

        Args:
            make_executor: Takes the defense and the remaining options of `ForwardExecutor`.
            image_count: The number of images to certify, or None if it is unknown.
        """
        return make_executor(self.request.smoothing, typical_request_size=50)

    @abc.abstractmethod
    def run(
        self, executor: ForwardExecutor, images: np.ndarray, ids: np.ndarray
    ) -> Iterator[tuple[int, Certificate]]:
        """Yields each image's index and certificate, in order of completion.

        Args:
            executor: The result of `prepare`.
            images: NHWC, as uint8 or as floats in [0, 1].
            ids: (N,) integers that select each image's noise.
        """


class PerImageMethod(CertificationMethod):
    """A method that selects each image's class by a vote, and then tests it on new samples.

    Attributes:
        requires_selection_votes: Whether to abstain without a test if no selection sample had a
            vote, that is, if all had NaN logits.
    """

    requires_selection_votes: ClassVar[bool] = True

    @abc.abstractmethod
    def test_class(self, image: np.ndarray, selected: SelectedClass) -> Job[MethodOutcome]:
        """Returns the job that tests the class `selected.label` on one float32 HWC `image`.

        The job is a generator. It yields `SampleRequest`s in the stream `RngStream.CERTIFY`, is
        sent the class of each sample, and returns what it proved.
        """

    def run(
        self, executor: ForwardExecutor, images: np.ndarray, ids: np.ndarray
    ) -> Iterator[tuple[int, Certificate]]:
        def certify_image(_: int, image: np.ndarray) -> Job[Certificate]:
            votes = yield SELECTION_REQUEST
            selected = SelectedClass.from_counts(count_class_votes(votes, executor.class_count))
            if selected.has_votes or not self.requires_selection_votes:
                outcome = yield from self.test_class(image, selected)
            else:
                outcome = MethodOutcome(0, sample_count=0, has_low_votes=True)
            return Certificate.from_outcome(self.span, selected.label, outcome)

        return run_jobs(executor, images, ids, certify_image)
