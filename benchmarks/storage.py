"""The CPU time of checking stored rows against their inputs, and of resuming a finished run.

    python -m benchmarks.storage [checks] [images] [settings]

The models are user-defined and get one pass for each image, which maximises the checks' fraction.
"""

import contextlib
import functools
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from jaxrobust.cli.commands import execute_command
from jaxrobust.configs.base import make_base_config
from jaxrobust.experiments import attacking, resumable
from jaxrobust.runs import custom_code, stages
from jaxrobust.runs.adversarial_images import create_attack_directory
from jaxrobust.runs.code_identity import CodeRegistry
from jaxrobust.runs.digests import RowDigests

_MODEL_SOURCE = """
import jax
import numpy as np
from jaxrobust.models import Architecture, Model

def load_linear():
    return lambda images: 20 * (images.mean((1, 2)) - 0.5)

def load_resnet20():
    architecture = Architecture("resnet20", 3, (32, 32, 3))
    rng = np.random.default_rng(0)
    shapes = architecture.get_variable_shapes()
    weights = jax.tree.map(lambda x: 0.01 * rng.random(x.shape, x.dtype), shapes)
    return Model(architecture, weights).prepare_for_inference()
"""
# Everything that a fresh run does to tie its rows to their inputs. None of these calls another.
_CHECKS = (
    (resumable, "hash_images"),
    (stages, "_update_record"),
    (custom_code, "_is_opaque"),
    (CodeRegistry, "_register_identity"),
    (RowDigests, "add_digest"),
)


def measure_cpu_seconds(function: Callable, *arguments: object) -> float:
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


@contextlib.contextmanager
def open_run(
    image_count: int, source: str, size: int, model: str = "linear"
) -> Iterator[tuple[ConfigDict, str]]:
    """Yields a config whose `source` is "arrays" or "files", and an empty run directory."""
    labels = np.arange(image_count) % 3
    images = np.random.default_rng(0).integers(0, 128, (image_count, size, size, 3), np.uint8)
    images[np.arange(image_count), ..., labels] += 128
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        config = make_base_config()
        (directory / "model.py").write_text(_MODEL_SOURCE)
        config.model.run, config.defense = f"{directory}/model.py:load_{model}", "none"
        config.data.test = str(directory / ("data.npz" if source == "arrays" else "data"))
        if source == "arrays":
            np.savez(config.data.test, images=images, labels=labels)
        for index in range(image_count if source == "files" else 0):
            path = Path(config.data.test, str(labels[index]), f"{index:06}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(images[index]).save(path, compress_level=1)
        yield config, str(directory / "run")


def measure_fresh_run(config: ConfigDict, workdir: str) -> tuple[float, float]:
    """Returns the CPU seconds of a fresh `evaluate`, and of the checks within it."""
    durations = []

    def add_timer(function: Callable) -> Callable:
        @functools.wraps(function)
        def call(*arguments: object) -> object:
            start = time.process_time()
            result = function(*arguments)
            durations.append(time.process_time() - start)
            return result

        return call

    with contextlib.ExitStack() as stack:
        for owner, name in _CHECKS:
            stack.enter_context(mock.patch.object(owner, name, add_timer(getattr(owner, name))))
        return measure_cpu_seconds(execute_command, "evaluate", config, workdir), sum(durations)


def benchmark_checks() -> None:
    for model, source in (("linear", "arrays"), ("linear", "files"), ("resnet20", "files")):
        with open_run(10_000, source, size=32, model=model) as run:
            total, checks = measure_fresh_run(*run)
        overhead = checks / (total - checks)
        print(
            f"fresh, {model}, 10,000 {source}: {total:.2f} s; "
            f"checks {checks:.3f} s, +{overhead:.1%}"
        )


def benchmark_images() -> None:
    for source in ("arrays", "files"):
        for count in (10_000, 100_000):
            with open_run(count, source, size=4) as run:
                execute_command("evaluate", *run)
                seconds = measure_cpu_seconds(execute_command, "evaluate", *run)
            print(
                f"resume, {count:,} {source}: {seconds:.2f} s, {1e6 * seconds / count:.0f} µs each"
            )


def benchmark_settings() -> None:
    """Fills each setting's directory with a copy of one real row, and resumes the sweep."""
    for count in (1_000, 10_000):
        with open_run(3, "arrays", size=4) as (config, workdir):
            config.data.limit, config.threat.linf = 1, 0.1
            config.attack.update(names="fgsm", checks=False)
            (template,) = attacking.attack(config, f"{workdir}_template")

            def copy_row(*arguments: object, row: dict = template) -> Iterator[dict]:
                create_attack_directory(*arguments[3:5])
                yield {key: row[key] for key in row.keys() - {"folder", "setting"}}

            config.threat.linf = tuple(np.linspace(1e-3, 1, count).tolist())
            with mock.patch.object(attacking, "_compute_rows", copy_row):
                attacking.attack(config, workdir)
            seconds = measure_cpu_seconds(execute_command, "attack", config, workdir)
        print(f"resume, {count:,} settings: {seconds:.2f} s, {1e3 * seconds / count:.2f} ms each")


def main(names: list[str]) -> None:
    benchmarks = {
        "checks": benchmark_checks,
        "images": benchmark_images,
        "settings": benchmark_settings,
    }
    warnings.simplefilter("ignore")
    # fsync only waits, and the progress bars would obscure the results.
    with mock.patch.object(os, "fsync", int), open(os.devnull, "w") as null:
        for name in names or benchmarks:
            with contextlib.redirect_stderr(null):
                benchmarks[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
