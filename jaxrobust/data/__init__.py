"""Datasets of labelled images: their file formats, preprocessing and training batches."""

from jaxrobust.data.dataset import Dataset
from jaxrobust.data.loading import load_dataset
from jaxrobust.data.preprocessing import Preprocessing

__all__ = ["Dataset", "Preprocessing", "load_dataset"]
