"""Random image transforms to put in front of a classifier: callables `(keys, images) -> images`."""

from jaxrobust.defenses.barrage.barrage import Barrage
from jaxrobust.defenses.barrage.transform import Transform
from jaxrobust.defenses.distributions import Exponential, FoldedGaussian, Gaussian, Laplace, Uniform
from jaxrobust.defenses.smoothing import Smoothing

__all__ = [
    "Barrage",
    "Exponential",
    "FoldedGaussian",
    "Gaussian",
    "Laplace",
    "Smoothing",
    "Transform",
    "Uniform",
]
