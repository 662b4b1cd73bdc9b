"""Inputs and constructors that the unit and integration tests of certification use."""

import numpy as np

from jaxrobust import Anchors, Smoothing, Threat
from jaxrobust.certification.registry import make_method
from tests.reference import oracles

DIGIT = oracles.load_digit()[4:24:2, 4:24:2]
PIXEL_NOISE = Smoothing(pixel=0.2)
ROTATION_METHODS = {"path": "path", "anchors": Anchors(count=720, parts=50, batch=200)}
# Half of the pixels are 0.62 and half are 0.98, so brightening clips the second half first.
TWO_TONE_IMAGES = np.repeat(np.float32([0.62, 0.98]), 8).reshape(1, 4, 4, 1)


def make_unclipped_method(
    threat_fields, smoothing_fields, *, alpha=0.001, shape=(8, 8, 1), method=None, max_draws=None
):
    threat = Threat(**threat_fields, clip=False)
    return make_method(threat, Smoothing(**smoothing_fields), alpha, shape, method, max_draws)


def make_boundary_classifier(transform, parameter, step):
    """Returns a linear classifier whose class for `transform(DIGIT, t)` changes at t=`parameter`.

    Its normal is the path's direction over `step`, so its vote rate changes as fast as any can.
    """
    image = transform(DIGIT, parameter)
    weights = transform(DIGIT, parameter - step) - image
    return oracles.make_linear_classifier(weights, (weights * image).sum())
