"""A complete certification method in one file. One line of `registry.METHODS` would enable it."""

import math

import numpy as np
from scipy import special

from jaxrobust.certification.base import PerImageMethod
from jaxrobust.certification.result import MethodOutcome
from jaxrobust.runtime.rng import RngStream
from jaxrobust.sampling.scheduler import SampleRequest


class HoeffdingMethod(PerImageMethod):
    """Certifies an ℓ₂ or L∞ ball from Hoeffding's bound on the vote rate under pixel noise."""

    @staticmethod
    def supports(threat):
        return threat.parts in (("l2",), ("linf",))

    def test_class(self, image, selected):
        request = self.request
        sample_count = request.max_draws or 1000
        votes = yield SampleRequest(RngStream.CERTIFY, 0, sample_count)
        margin = math.sqrt(-math.log(request.alpha) / (2 * sample_count))
        min_rate = max(np.mean(votes == selected.label) - margin, 0.5)
        radius = request.smoothing.pixel * special.ndtri(min_rate)
        if request.threat.linf:
            radius /= math.sqrt(image.size)
        distance = math.inf if radius > self.span.radius else radius
        return MethodOutcome(distance, sample_count, has_low_votes=True)
