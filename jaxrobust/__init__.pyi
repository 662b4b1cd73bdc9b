from . import attacks, transforms
from ._version import __version__
from .attacks import AttackResult, attack
from .certification import Anchors, Certificates, Status, Votes, certify
from .defenses import (
    Barrage,
    Exponential,
    FoldedGaussian,
    Gaussian,
    Laplace,
    Smoothing,
    Transform,
    Uniform,
)
from .errors import InputError
from .experiments.certifying import load_votes
from .models.denoising.classifier import denoise
from .runs.loading import load_model, load_surrogates
from .runs.results import load_results
from .sampling import ABSTAIN, Prediction, predict
from .threats.parametric import Path, saturating_brightness
from .threats.threat import Threat

__all__ = [
    "ABSTAIN",
    "Anchors",
    "AttackResult",
    "Barrage",
    "Certificates",
    "Exponential",
    "FoldedGaussian",
    "Gaussian",
    "InputError",
    "Laplace",
    "Path",
    "Prediction",
    "Smoothing",
    "Status",
    "Threat",
    "Transform",
    "Uniform",
    "Votes",
    "__version__",
    "attack",
    "attacks",
    "certify",
    "denoise",
    "load_model",
    "load_results",
    "load_surrogates",
    "load_votes",
    "predict",
    "saturating_brightness",
    "transforms",
]
