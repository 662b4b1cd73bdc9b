"""Runs the benchmarks on the local devices, with no network and no data files."""

import functools
import os
import tempfile
import time
import warnings

import jax
from absl import app, flags, logging

from benchmarks.attacks import benchmark_eot_gradient, benchmark_eot_peak_memory
from benchmarks.barrage import benchmark_barrage
from benchmarks.certificates import (
    benchmark_arc_length,
    benchmark_path_method,
    benchmark_sequential_test,
)
from benchmarks.prediction import benchmark_prediction
from benchmarks.timing import HEADER, Comparison
from benchmarks.training import benchmark_training_step
from jaxrobust import Threat, load_model
from jaxrobust.configs import get_config
from jaxrobust.data import load_dataset
from jaxrobust.experiments.training import train
from jaxrobust.models import Architecture, Model

_RUN = flags.DEFINE_string(
    "run", None, "The run whose model to certify. By default, it trains one."
)
_DATA = flags.DEFINE_string("data", "digits:test", "The digits to certify.")
_EVERY = flags.DEFINE_integer("every", 41, "Certify every n-th of them.")
_BASELINE = flags.DEFINE_integer(
    "baseline_images", 0, "How many of those get all the anchors; 0 extrapolates from one."
)
_PHOTO = flags.DEFINE_string("photo", None, "The photograph whose path is measured.")


@functools.cache
def _load_model() -> Model:
    if _RUN.value:
        return load_model(_RUN.value)
    config = get_config("demo")
    config.threat.scaling, config.train.epochs = 0.15, 3
    config.train.batch_size += -config.train.batch_size % jax.local_device_count()
    with tempfile.TemporaryDirectory() as workdir, warnings.catch_warnings(action="ignore"):
        return train(config, workdir)  # It warns that the two threats cannot be certified at once.


def _benchmark_digits(threat: Threat) -> Comparison:
    data = load_dataset(_DATA.value)[:: _EVERY.value]
    return benchmark_path_method(_load_model(), data, threat, _BASELINE.value)


_BENCHMARKS = {
    "rotation": functools.partial(_benchmark_digits, Threat(rotation=50)),
    "scaling": functools.partial(_benchmark_digits, Threat(scaling=0.15)),
    "l2": lambda: benchmark_sequential_test(_load_model(), load_dataset(_DATA.value)[:200]),
    "length": lambda: benchmark_arc_length(_PHOTO.value),
    "predict32": functools.partial(benchmark_prediction, Architecture("resnet20", 10, (32, 32, 3))),
    "predict224": functools.partial(
        benchmark_prediction, Architecture("resnet50", 1000, (224, 224, 3))
    ),
    "train": benchmark_training_step,
    "barrage32": functools.partial(benchmark_barrage, 32, batch_size=64, min_speedup=3),
    "barrage224": functools.partial(benchmark_barrage, 224, batch_size=4, min_speedup=2),
}
# These take minutes each, and run only if they are named.
_LONG_BENCHMARKS = {
    "eot224": functools.partial(
        benchmark_eot_gradient, Architecture("resnet50", 1000, (224, 224, 3))
    ),
    "eot32": functools.partial(benchmark_eot_gradient, Architecture("resnet20", 10, (32, 32, 3))),
    "eot_memory": benchmark_eot_peak_memory,
}
_ONLY = flags.DEFINE_multi_enum(
    "only", list(_BENCHMARKS), [*_BENCHMARKS, *_LONG_BENCHMARKS], "What to run."
)


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.ERROR)
    if not {"JAX_NUM_CPU_DEVICES", "XLA_FLAGS"} & os.environ.keys():
        jax.config.update("jax_num_cpu_devices", 2)  # As the commands do.
    start = time.perf_counter()
    devices = jax.local_devices()
    print(f"JAX {jax.__version__} on {len(devices)} x {devices[0].device_kind}\n{HEADER}")
    for name in _ONLY.value:
        print((_BENCHMARKS | _LONG_BENCHMARKS)[name](), flush=True)
    print(f"Finished in {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    app.run(main)
