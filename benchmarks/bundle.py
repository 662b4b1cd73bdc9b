"""Writes a trained and certified run of a shipped TSS config as the bundled model of that name.

usage: python -m benchmarks.bundle RUN
"""

import json
import sys

import flax.traverse_util
import jax
import numpy as np
import safetensors.numpy

from jaxrobust import load_model, load_results
from jaxrobust.models.importers.bundled import BUNDLED_DIRECTORY
from jaxrobust.runs.directory import require_record, resolve_workdir
from jaxrobust.sampling.statistics import format_accuracy


def main(run: str) -> None:
    record = require_record(resolve_workdir(run), "train")
    name = record["config"]["published"]
    dataset = name.partition("_")[0]
    rows = load_results(run, "certify")
    description = {
        "architecture": record["settings"]["model"],
        "commands": [
            f"jaxrobust train --config={name} --workdir=runs/{name} "
            f"--config.data.train={dataset}_train.npz --config.data.test={dataset}_test.npz",
            f"jaxrobust certify --workdir=runs/{name}",
        ],
        "result": {
            "images": len(rows),
            "certified_accuracy": format_accuracy([row["certified_correct"] for row in rows]),
            "forward_passes_per_image": round(np.mean([row["forward_passes"] for row in rows])),
        },
    }
    variables = jax.device_get(load_model(run, fold=False).variables)
    BUNDLED_DIRECTORY.mkdir(exist_ok=True)
    tensors = flax.traverse_util.flatten_dict(variables, sep="/")
    safetensors.numpy.save_file(tensors, BUNDLED_DIRECTORY / f"{name}.safetensors")
    text = json.dumps(description, indent=2, ensure_ascii=False)
    (BUNDLED_DIRECTORY / f"{name}.json").write_text(f"{text}\n", "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
