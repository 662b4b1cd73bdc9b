"""Configs, files and commands that several test modules share."""

import json
import os
import re
import runpy
import shlex
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
from absl import flags
from PIL import Image
from safetensors.numpy import save_file

from jaxrobust import cli
from jaxrobust.configs import get_config

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
FIXTURES = ROOT / "tests" / "fixtures"


PYTORCH_FIXTURES = FIXTURES / "pytorch"


PYTORCH_GENERATOR = runpy.run_path(str(PYTORCH_FIXTURES / "make.py"))


PYTORCH_NETWORKS = json.loads((PYTORCH_FIXTURES / "networks.json").read_text())


def make_small_config(data, **changes):
    """Returns the config of a run of a few seconds. In `changes`, `__` represents a dot."""
    config = get_config("demo")
    config.update_from_flattened_dict(
        {"data.train": str(data), "data.test": str(data), "data.limit": 6, "threat.rotation": 10}
        | {"train.epochs": 10, "train.batch_size": 16, "train.learning_rate": 1e-3}
        | {"train.consistency": 1.0, "train.entropy": 0.1}
        | {name.replace("__", "."): value for name, value in changes.items()}
    )
    return config


def write_image_directory(root, images, names):
    """Writes PNG files into one subdirectory of `root` for each class name."""
    for index, (image, name) in enumerate(zip(images, names, strict=True)):
        (directory := root / str(name)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.squeeze()).save(directory / f"{index:03}.png")
    return root


def make_pod_configs(data, trained):
    """Returns configs for one training step, and for each command on the model in `trained`."""
    step = {"train__epochs": 1, "train__batch_size": 44, "train__optimizer": "sgd"}
    step |= {"model__name": "resnet7_slim", "train__shift": 1, "data__holdout": 4}
    scored = {"model__run": str(trained), "data__limit": 7, "smoothing__pixel": 0.3}
    attacked = {"threat__rotation": 0, "threat__l2": "0.2,0.4", "attack__names": "pgd"}
    attacked |= {"attack__steps": 1, "attack__samples": 20, "attack__checks": False}
    return {
        "train": make_small_config(data, **step),
        "evaluate": make_small_config(data, **scored),
        "certify": make_small_config(data, **scored),
        "attack": make_small_config(data, **scored, **attacked),
    }


def write_weights(path, name, prefix="", changes=None):
    """Writes a safetensors file with the weights of the fixture's PyTorch logits."""
    state = {
        prefix + x: y
        for x, y in PYTORCH_GENERATOR["draw"](PYTORCH_NETWORKS[name]["shapes"]).items()
    }
    state |= changes or {}
    save_file({x: np.asarray(y, "f4") for x, y in state.items() if y is not None}, path)
    return path


def read_examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


def read_shell_examples(page):
    lines = "".join(read_examples(page, "sh")).replace("\\\n", "").splitlines()
    return list(map(shlex.split, lines))


def run_command(*arguments):
    """Runs the command in this process, which avoids starting Python and JAX."""
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(warnings, "formatwarning"),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            cli._main(cli._parse_flags(["jaxrobust", *map(str, arguments)]))
        finally:
            flags.FLAGS.unparse_flags()
