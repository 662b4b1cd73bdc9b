"""Runs the numerical and soundness tests on this machine's accelerator, and times every job.

usage: python -m benchmarks.accelerator [--size=224] [--notests] [JOB ...]

The network is in bfloat16, with random weights. First every job makes a first call, which
compiles, while the tests run in other processes. Then each job is timed alone, beside the
network's own passes and, if PyTorch is installed, the same loop in PyTorch.
"""

import functools
import importlib.util
import math
import os
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging

from benchmarks import floors
from benchmarks.timing import (
    ARCHITECTURES,
    format_target,
    make_forward_timer,
    make_gradient_timer,
    measure_steady_seconds,
    time_call,
)
from jaxrobust import Smoothing, Threat, certify
from jaxrobust.models import Model
from tests.reference.photographs import load_photographs
from tests.reference.random_models import make_random_model

_SIZE = flags.DEFINE_enum(
    "size", "224", [str(size) for size in ARCHITECTURES], "The image size in pixels."
)
_TESTS = flags.DEFINE_bool("tests", True, "Run the numerical and soundness tests.")
_TEST_TIMEOUT = flags.DEFINE_integer("test_timeout", 330, "Stop the tests after so many seconds.")
_BATCH = flags.DEFINE_integer("batch", 256, "A device's batch in training and in PyTorch.")
_JOB_SECONDS = flags.DEFINE_float("job_seconds", 2, "The network's time in each job.")

_MAX_PIXELS = 2**26
_ATTACK_STEPS = 32
_MIN_FLOOR_FRACTIONS = {"predict_smoothing": 0.9, "attack_barrage": 0.5}
_MAX_ROTATION_SECONDS = 10
_PYTORCH_LOOPS = {"certify_l2": "predict_smoothing"}  # Where the name differs from the job's.

Floors = tuple[float, float]  # The network's seconds for a forward pass, and for a gradient.


def _start_tests() -> subprocess.Popen:
    platform = "cpu" if jax.default_backend() == "cpu" else ""
    environment = os.environ | {"XLA_FLAGS": "", "JAX_PLATFORMS": platform}
    worker_count = min(max(os.process_cpu_count() * 3 // 4, 1), 16)
    options = ["-m", "numerical", "-n", str(worker_count), "--dist", "worksteal", "--tb", "short"]
    return subprocess.Popen(
        [sys.executable, "-m", "pytest", *options],
        cwd=Path(__file__).parents[1],
        env=environment,
        process_group=0,
    )


def _wait_for_tests(tests: subprocess.Popen, timeout: float) -> bool:
    """Returns whether the tests passed. After `timeout` it interrupts them, and they fail."""
    try:
        return tests.wait(max(timeout, 0)) == 0
    except subprocess.TimeoutExpired:
        os.killpg(tests.pid, signal.SIGINT)
        tests.wait()
        print("The tests did not finish. Raise --test_timeout to run them all.")
        return False


def _classify_with_failures(model: Model, fraction: jax.Array, images: jax.Array) -> jax.Array:
    """Returns class 0, unless the low digits of one noisy pixel fall below `fraction`."""
    is_failure = (1024 * images[:, images.shape[1] // 2, images.shape[2] // 2, 0]) % 1 < fraction
    labels = jax.nn.one_hot(is_failure.astype(int), model.architecture.classes)
    return jnp.tanh(model(images)) + 3 * labels


def _certify_wide_rotation(model: Model, images: np.ndarray) -> floors.PassCounts:
    """The cost depends on the fraction of votes that the class loses, which is set to 2%."""
    result = certify(
        jax.tree_util.Partial(_classify_with_failures, model, np.float32(0.02)),
        images,
        key=jax.random.key(0),
        threat=Threat(rotation=30),
        smoothing=Smoothing(pixel=0.5, disc=True),
    )
    if not result.certified.all():
        raise RuntimeError(f"The ±30° certificate failed with {result.status}.")
    return result.forward_passes.sum(), 0


def _make_jobs(model: Model, forward_seconds: float) -> dict[str, Callable[[], Callable]]:
    """Returns, by name, a function that prepares each job. A job returns its passes."""
    shape = model.architecture.image_shape
    jobs_by_name = floors.make_jobs(shape[0], _ATTACK_STEPS)
    jobs_by_name["certify_30_degrees"] = _certify_wide_rotation, math.inf

    def prepare_job(run: floors.Job, passes_per_image: float) -> Callable:
        count = round(_JOB_SECONDS.value / forward_seconds / passes_per_image)
        count = min(1 << (max(count, 1) - 1).bit_length(), _MAX_PIXELS // shape[0] ** 2)
        return functools.partial(run, model, load_photographs(shape)[np.arange(count) % 4])

    jobs = {name: functools.partial(prepare_job, *job) for name, job in jobs_by_name.items()}
    batch_size = _BATCH.value * jax.local_device_count()
    for defense in floors.TRAINING_DEFENSES:
        jobs[f"train_{defense}"] = functools.partial(
            floors.make_training_step, model.architecture, defense, batch_size, "bfloat16"
        )
    return jobs


def _compile_jobs(jobs: dict[str, Callable[[], Callable]]) -> dict[str, Callable]:
    """Makes each job's first call, in threads. Returns the jobs that did not raise."""

    def call_once(prepare: Callable[[], Callable]) -> tuple[Callable, float]:
        job = prepare()
        return job, time_call(job)[0]

    compiled = {}
    with ThreadPoolExecutor(max(os.process_cpu_count() // 2, 1)) as pool:
        slowest_first = sorted(jobs, key=lambda name: "barrage" not in name)
        names = {pool.submit(call_once, jobs[name]): name for name in slowest_first}
        for future in as_completed(names):
            if (error := future.exception()) is not None:
                print(f"{names[future]} FAILED: {error!r}")
                continue
            compiled[names[future]], seconds = future.result()
            print(f"{names[future]}: first call {seconds:.0f} s, beside the others")
    return {name: compiled[name] for name in jobs if name in compiled}


def _time_path(name: str, job: Callable, floor: Floors, pytorch_rates: dict[str, float]) -> None:
    seconds, (forward_count, gradient_count) = time_call(job)
    rate = (gradient_count or forward_count) / seconds
    fraction = (forward_count * floor[0] + gradient_count * floor[1]) / seconds
    unit = "gradients" if gradient_count else "samples"
    line = f"{name:<20}{seconds:>7.2f} s{rate:>12,.0f} {unit}/s, {fraction:.0%} of the network's"
    if pytorch_rate := pytorch_rates.get(_PYTORCH_LOOPS.get(name, name)):
        line += f", {rate / pytorch_rate:.2f} times PyTorch's {pytorch_rate:,.0f}"
    if minimum := _MIN_FLOOR_FRACTIONS.get(name):
        line += f"; {format_target(f'{minimum:.0%}', fraction >= minimum)}"
    if name == "certify_30_degrees":
        line += f"; {format_target(f'{_MAX_ROTATION_SECONDS} s', seconds < _MAX_ROTATION_SECONDS)}"
    print(line)


def main(arguments: list[str]) -> int:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The tests share the device.
    sys.stdout.reconfigure(line_buffering=True)
    logging.set_verbosity(logging.ERROR)
    warnings.filterwarnings("ignore", "(?!.*(kernel|memory))")
    start = time.perf_counter()
    architecture = ARCHITECTURES[int(_SIZE.value)]
    print(f"JAX {jax.__version__} on {jax.local_device_count()} x {jax.devices()[0].device_kind}")
    tests = _start_tests() if _TESTS.value else None
    float32_model = make_random_model(architecture).prepare_for_inference()
    model = float32_model.prepare_for_inference("bfloat16")
    with ThreadPoolExecutor(2) as pool:
        timers = [
            pool.submit(make_timer, model)
            for make_timer in (make_forward_timer, make_gradient_timer)
        ]
        jobs = _make_jobs(model, timers[0].result()())
        if unknown := set(arguments[1:]) - jobs.keys():
            raise app.UsageError(f"Unknown jobs {sorted(unknown)}. Choose from {list(jobs)}.")
        jobs = {name: jobs[name] for name in arguments[1:] or jobs}
        compiled = _compile_jobs(jobs)
    remaining_seconds = start + _TEST_TIMEOUT.value - time.perf_counter()
    tests_passed = tests is None or _wait_for_tests(tests, remaining_seconds)

    floor = timers[0].result()(), timers[1].result()()
    print(
        f"{architecture.name} alone: {1 / floor[0]:,.0f} samples/s, {1 / floor[1]:,.0f} gradients/s"
    )
    pytorch_rates = {}
    if importlib.util.find_spec("torch"):
        from benchmarks.versus.loops import measure_pytorch_rates

        pytorch_rates = measure_pytorch_rates(float32_model, _BATCH.value)
    for name, job in compiled.items():
        if name.startswith("train"):
            rate = _BATCH.value * jax.local_device_count() / measure_steady_seconds(job)
            print(f"{name:<20}{rate:>21,.0f} images/s")
        else:
            _time_path(name, job, floor, pytorch_rates)
    print(f"Finished in {time.perf_counter() - start:.0f} s.")
    return int(not tests_passed or len(compiled) < len(jobs))


if __name__ == "__main__":
    app.run(main)
