"""Commands from launch to exit: with an empty compilation cache, a warm one, and many images.

usage: python -m benchmarks.commands IMAGE_SIZE [NAME ...]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.timing import ARCHITECTURES, time_call
from tests.reference.photographs import load_photographs

_IMAGE_COUNTS = {28: 200, 32: 50, 96: 8, 224: 4}
_SCORING = "model.run=model data.test=images.npz"
_PGD = (
    f"{_SCORING} threat.linf=8/255 attack.names=pgd attack.steps=4 attack.checks=False"
    " attack.samples=1 attack.repeats=1"
)
_COMMANDS = {
    "evaluate": f"evaluate {_SCORING} defense=none",
    "evaluate_barrage": f"evaluate {_SCORING} defense=barrage evaluate.k=5",
    "certify": f"certify {_SCORING} threat.l2=0.06",
    "attack": f"attack {_PGD} defense=none",
    "attack_barrage": f"attack {_PGD} defense=barrage",
}
_CONFIG_SOURCE = "from ml_collections import ConfigDict as get_config  # All the defaults."


def _time_launch(directory: Path, cache_name: str, *arguments: str) -> str:
    """Returns the formatted seconds of one command, run in `directory`."""
    environment = os.environ | {"XDG_CACHE_HOME": str(directory / "caches" / cache_name)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, "-m", "jaxrobust", *arguments]
    options = {"cwd": directory, "env": environment, "capture_output": True, "text": True}
    seconds, result = time_call(lambda: subprocess.run(command, check=False, **options))
    if result.returncode:
        sys.exit(result.stderr)
    return f"{seconds:>8.1f}"


def _time_commands(directory: Path, image_size: int, names: tuple[str, ...]) -> None:
    architecture = ARCHITECTURES[image_size]
    image_count = _IMAGE_COUNTS[image_size]
    images = load_photographs(architecture.image_shape)[np.arange(image_count) % 4]
    labels = np.arange(image_count) % 2
    np.savez(directory / "images.npz", images=np.uint8(255 * images), labels=labels)
    (directory / "base.py").write_text(_CONFIG_SOURCE)

    def time_run(cache_name: str, workdir: str, command_line: str) -> str:
        command, *overrides = command_line.split()
        flags = ["--config=base.py", f"--workdir={workdir}", *(f"--config.{x}" for x in overrides)]
        return _time_launch(directory, cache_name, command, *flags)

    columns = f"{'cold':>8}{'warm':>8}{f'{image_count} images':>12}"
    print(f"{architecture.name} at {image_size} px, seconds{columns}")
    train = (
        f"train data.train=images.npz model.name={architecture.name} train.epochs=1"
        f" train.batch_size={min(image_count, 32)} train.copies=1"
    )
    print(f"{'train, an epoch':<26}", *(time_run("train", x, train) for x in ("model", "again")))
    for name in names or _COMMANDS:
        cells = [
            time_run(name, f"runs/{name}{index}", f"{_COMMANDS[name]} {selection}")
            for index, selection in enumerate(["data.limit=1", "data.limit=1 data.first=1", ""])
        ]
        print(f"{name:<26}", *cells, flush=True)
    print(f"{'report of all those':<26}", _time_launch(directory, "report", "report", "runs"))
    print(f"{'--help':<26}", _time_launch(directory, "help", "--help"))


def main(image_size: str, *names: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        _time_commands(Path(directory), int(image_size), names)


if __name__ == "__main__":
    main(*sys.argv[1:])
