"""Every path through the public calls, beside the time of the classifier's own passes.

usage: python -m benchmarks.floors IMAGE_SIZE [train | plain | JOB ...]

The weights are random. The initial call compiles. Repeated calls alternate with the floor.
`plain` certifies rotation with a user's own small network, on JAX's default single CPU device.
"""

import functools
import sys
import warnings
from collections.abc import Callable

import jax
import numpy as np

from benchmarks.timing import (
    ARCHITECTURES,
    make_forward_timer,
    make_gradient_timer,
    measure_interleaved,
    measure_steady_seconds,
    time_call,
)
from jaxrobust import Barrage, Smoothing, Threat, attack, certify, predict
from jaxrobust.configs import get_config
from jaxrobust.data import Dataset
from jaxrobust.data.pipeline import iterate_training_batches
from jaxrobust.experiments.config import parse_config
from jaxrobust.experiments.training import make_classifier_trainer
from jaxrobust.models import Architecture, Model
from jaxrobust.runtime import sharding
from tests.reference.photographs import load_photographs
from tests.reference.random_models import make_random_model

_SECONDS, _ATTACK_SECONDS = 2, 6  # Of the classifier's passes, for step_seconds job.
_MAX_PIXELS = 2**26
_PLAIN_IMAGES = 16
_HEADER = f"{'':<20}{'images':>7}{'cold':>8}{'warm':>8}{'floor':>8}{'ratio':>8}"
_PIXEL_NOISE = Smoothing(pixel=0.25, disc=True)
_RESOLVABLE_NOISE = Smoothing(blur=4, translation=5, brightness=0.3, contrast=0.3)

TRAINING_DEFENSES = ("none", "smoothing", "barrage")

PassCounts = tuple[float, float]  # Forward passes, and gradients.
Job = Callable[[Model, np.ndarray], PassCounts]


def _make_prediction_job(defense, samples: int) -> tuple[Job, float]:
    def run(model: Model, images: np.ndarray) -> PassCounts:
        result = predict(model, images, key=jax.random.key(0), defense=defense, samples=samples)
        return result.forward_passes.sum(), 0

    return run, samples


def _make_certification_job(
    threat: Threat, smoothing: Smoothing | None, pass_estimate: float
) -> tuple[Job, float]:
    def run(model: Model, images: np.ndarray) -> PassCounts:
        result = certify(model, images, key=jax.random.key(0), threat=threat, smoothing=smoothing)
        return result.forward_passes.sum(), 0

    return run, pass_estimate


def _make_attack_job(threat: Threat, defense, name: str, **options: int) -> tuple[Job, float]:
    samples = 1 if defense is None else 10

    def run(model: Model, images: np.ndarray) -> PassCounts:
        result = attack(
            model,
            images,
            np.zeros(len(images), int),
            key=jax.random.key(0),
            threat=threat,
            defense=defense,
            attacks=name,
            **options | {"samples": samples, "rule": "mean", "repeats": 1, "checks": False},
        )
        sample_count = sum(row["attacks"][name]["draws"] for row in result.rows)
        scoring_passes = 4 * samples * len(images)  # Selection and scoring of two candidates.
        return (
            (scoring_passes + sample_count, 0)
            if name == "random"
            else (scoring_passes, sample_count)
        )

    return run, samples * (4 + options.get("attempts", 0) + 3 * options.get("steps", 0))


def make_jobs(image_size: int, steps: int | None = None) -> dict[str, tuple[Job, float]]:
    """Returns step_seconds job by name, with an estimate of its forward passes per image."""
    linf = Threat(linf=8 / 255)
    steps = steps or (20 if image_size < 50 else 2)
    return {
        "predict": _make_prediction_job(None, 1),
        "predict_smoothing": _make_prediction_job(_PIXEL_NOISE, 100),
        "predict_barrage": _make_prediction_job(Barrage(5), 20),
        "certify_l2": _make_certification_job(Threat(l2=0.25), _PIXEL_NOISE, 150),
        "certify_four": _make_certification_job(
            Threat(blur=1, translation=2, brightness=0.1, clip=False), _RESOLVABLE_NOISE, 150
        ),
        "certify_shifts": _make_certification_job(Threat(translation=5), None, 81),
        "certify_rotation": _make_certification_job(
            Threat(rotation=10 * (28 / image_size) ** 1.5), _PIXEL_NOISE, 500
        ),
        "attack": _make_attack_job(linf, None, "pgd", steps=20),
        "attack_smoothing": _make_attack_job(linf, _PIXEL_NOISE, "pgd", steps=steps),
        "attack_barrage": _make_attack_job(linf, Barrage(5), "pgd", steps=steps),
        "attack_rotation": _make_attack_job(
            Threat(rotation=30), _PIXEL_NOISE, "random", attempts=2 * steps
        ),
    }


def make_training_step(
    architecture: Architecture, defense: str, image_count: int, dtype: str = "float32"
) -> Callable[[], jax.Array]:
    """Returns a function that takes one step on a fixed batch, and returns its loss."""
    images = load_photographs(architecture.image_shape)[np.arange(image_count) % 4]
    data = Dataset(images, *[np.arange(image_count) % 2] * 2)
    config = get_config("demo")
    mesh = sharding.make_local_mesh()
    config.update(defense=defense, model={"name": architecture.name, "dtype": dtype})
    config.train.copies, config.threat.rotation = 1, 30 if defense == "smoothing" else 0
    trainer = make_classifier_trainer(parse_config(config), data)
    batch = jax.device_put(
        next(iterate_training_batches(data, image_count, 0)), sharding.make_batch_sharding(mesh)
    )
    step = trainer.make_step(mesh)
    state = jax.jit(trainer.init_state)(make_random_model(trainer.model).variables)

    def take_step() -> jax.Array:
        nonlocal state
        state, metrics = step(state, batch)
        return metrics["loss"]

    return take_step


def _time_training(architecture: Architecture) -> None:
    image_count = jax.local_device_count() * (64 if architecture.image_shape[0] < 50 else 4)
    first_seconds, timers = {}, []
    for defense in TRAINING_DEFENSES:
        take_step = make_training_step(architecture, defense, image_count)
        first_seconds[defense] = time_call(take_step)[0]
        timers.append(functools.partial(measure_steady_seconds, take_step, 1))
    seconds = measure_interleaved(*timers)
    for (defense, first_call_seconds), step_seconds in zip(
        first_seconds.items(), seconds, strict=True
    ):
        _print_row(
            f"train_{defense}", image_count, first_call_seconds, step_seconds, seconds[0], 1.3
        )


def _classify_plain(weights: list[jax.Array], images: jax.Array) -> jax.Array:
    """Three 3×3 convolutions of 32 channels, a global mean and a linear layer."""
    *kernels, head = weights
    for kernel in kernels:
        layout = "NHWC", "HWIO", "NHWC"
        outputs = jax.lax.conv_general_dilated(images, kernel, (1, 1), "SAME", None, None, layout)
        images = jax.nn.relu(outputs)
    return images.mean((1, 2)) @ head


def _time_plain_network(image_shape: tuple[int, ...]) -> None:
    shapes = [(3, 3, channels, 32) for channels in (image_shape[2], 32, 32)] + [(32, 10)]
    rng = np.random.default_rng(0)
    weights = [0.1 * rng.standard_normal(shape, np.float32) for shape in shapes]
    model = jax.tree_util.Partial(_classify_plain, jax.device_put(weights))
    timers = make_forward_timer(model, image_shape), None
    run = functools.partial(make_jobs(image_shape[0])["certify_rotation"][0], model)
    images = load_photographs(image_shape)[np.arange(_PLAIN_IMAGES + 1) % 4]
    print(_HEADER)
    _print_row("plain_rotation", _PLAIN_IMAGES, *_measure_job(run, images, timers), 1.3)


def _measure_job(run: Callable, images: np.ndarray, timers: tuple) -> tuple[float, float, float]:
    """Returns the seconds of the initial call, of a repeated call, and of its floor."""
    first_call_seconds = time_call(lambda: run(images[:-1]))[0]
    passes = []

    def measure_floor() -> float:
        return sum(x * timer(0.4) for x, timer in zip(passes[0], timers, strict=True) if x)

    later_call_seconds, floor_seconds = measure_interleaved(
        lambda: time_call(lambda: passes.append(run(images[1:])))[0], measure_floor
    )
    return first_call_seconds, later_call_seconds, floor_seconds


def _print_row(
    name: str,
    image_count: int,
    first_call_seconds: float,
    seconds: float,
    floor: float,
    max_ratio: float,
) -> None:
    cells = f"{image_count:>7,}{first_call_seconds:>8.1f}"
    cells += f"{seconds:>8.2f}{floor:>8.2f}{seconds / floor:>8.2f}"
    status = "  MISSED" if seconds > max_ratio * floor else ""
    print(f"{name:<20}{cells}{status}", flush=True)


def main(image_size: str, *names: str) -> None:
    warnings.simplefilter("ignore")
    architecture = ARCHITECTURES[int(image_size)]
    jobs = make_jobs(int(image_size))
    if names == ("train",):  # On one CPU device, as `jaxrobust train` is.
        return _time_training(architecture)
    if names == ("plain",):
        return _time_plain_network(architecture.image_shape)
    jax.config.update("jax_num_cpu_devices", 2)
    model = make_random_model(architecture).prepare_for_inference()
    timers = make_forward_timer(model), make_gradient_timer(model)
    floors = [timer() for timer in timers]
    print(f"{architecture.name} at {image_size} px: floors {floors[0]:.3g} and {floors[1]:.3g} s")
    print(_HEADER)
    for name in names or jobs:
        run, pass_estimate = jobs[name]
        seconds = _ATTACK_SECONDS if name.startswith("attack") else _SECONDS
        image_count = min(
            2 * max(round(seconds / floors[0] / pass_estimate / 2), 1),
            _MAX_PIXELS // int(image_size) ** 2,
        )
        images = load_photographs(architecture.image_shape)[np.arange(image_count + 1) % 4]
        _print_row(
            name, image_count, *_measure_job(functools.partial(run, model), images, timers), 1.4
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
