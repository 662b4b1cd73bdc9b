"""Configs for the 8 px images of the `small_data` fixture. In `changes`, "__" stands for a dot."""

from pathlib import Path

from jaxrobust.configs import get_config
from tests.helpers import make_small_config

IMAGE_SHAPES = {"mnist": (28, 28, 1), "cifar10": (32, 32, 3), "imagenet": (224, 224, 3)}

# A classifier that needs no training. It returns the class with the nearest mean pixel value.
NEAREST_MEAN_MODEL = f"{Path(__file__).with_name('nearest_mean.py')}:load_classifier"

# Values of `barrage.without` that leave only transforms that compile quickly.
ALL_BUT_THREE_GROUPS = "jpeg,noise,fft,seam_carving,contrast,denoise,grey,colour_space"
ALL_BUT_PRECISION = "jpeg,noise,fft,resize,contrast,denoise,grey,colour_space,swirl"


def make_config(name, data, defaults, changes):
    config = get_config(name)
    values = {"data__train": str(data), "data__test": str(data)} | defaults | changes
    config.update_from_flattened_dict({key.replace("__", "."): values[key] for key in values})
    return config


def make_brightness_config(data, **changes):
    """Returns a config with a brightness threat, for `NEAREST_MEAN_MODEL`."""
    defaults = {
        "model__run": NEAREST_MEAN_MODEL,
        "threat__rotation": 0,
        "threat__brightness": 0.05,
        "threat__clip": False,
        "smoothing__brightness": "laplace:0.05",
        "smoothing__pixel": 0.0,
        "smoothing__disc": False,
        "attack__attempts": 10,
    }
    return make_small_config(data, **defaults | changes)


def make_barrage_config(data, name="cifar10_barrage", **changes):
    """Returns the shipped config `name`, with a barrage of three groups and a small network."""
    defaults = {
        "data__holdout": 8,
        "model__name": "mnist",
        "barrage__without": ALL_BUT_THREE_GROUPS,
        "train__k": (0, 3),
        "train__shift": 0,
        "train__batch_size": 8,
        "evaluate__k": (3, 0),
        "evaluate__samples": (1, 4),
        "evaluate__chunk_size": 8,
    }
    return make_config(name, data, defaults, changes)


def make_pgd_config(data, **changes):
    """Returns a config that attacks 12 images at two L∞ budgets, with no defense."""
    defaults = {
        "data__holdout": 0,
        "data__every": 4,
        "model__name": "mnist",
        "defense": "none",
        "barrage__without": ALL_BUT_PRECISION,
        "train__k": 1,
        "train__shift": 0,
        "train__batch_size": 8,
        "train__learning_rate": 0.003,
        "threat__linf": "8/255,0.3",
        "attack__names": "pgd",
        "attack__steps": 5,
        "evaluate__k": 1,
        "evaluate__samples": 1,
    }
    return make_config("cifar10_barrage", data, defaults, changes)
