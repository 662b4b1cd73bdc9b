"""Runs a classifier on many random samples of many images."""

from jaxrobust.sampling.aggregation import ABSTAIN, vote_counts
from jaxrobust.sampling.prediction import Prediction, predict

__all__ = ["ABSTAIN", "Prediction", "predict", "vote_counts"]
