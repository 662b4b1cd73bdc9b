"""Timers, the floor set by the classifier's own passes, and the format of a comparison."""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrobust.models import Architecture, Model
from jaxrobust.runtime import sharding
from jaxrobust.runtime.compilation import apply_passes, jit_program
from jaxrobust.runtime.cpu_kernels import NO_FUSIONS

# The network for each image size, in pixels. Nothing was tuned at 96 px.
ARCHITECTURES = {
    28: Architecture("mnist", 10, (28, 28, 1)),
    32: Architecture("resnet20", 10, (32, 32, 3)),
    96: Architecture("resnet50", 1000, (96, 96, 3)),
    224: Architecture("resnet50", 1000, (224, 224, 3)),
}

HEADER = f"{'seconds':<46}" + "".join(
    f"{name:>11}" for name in ("ours", "baseline", "speed-up", "floor", "of floor")
)


class Comparison(NamedTuple):
    """One feature's seconds for a unit of work, without compilation, beside its baseline's."""

    feature: str
    seconds: float
    baseline_seconds: float
    floor_seconds: float | None  # None where no classifier is involved.
    notes: list[str]

    def __str__(self) -> str:
        speedup = self.baseline_seconds / self.seconds
        cells = f"{self.seconds:>11.3g}{self.baseline_seconds:>11.3g}{speedup:>10.1f}x"
        if self.floor_seconds is not None:
            cells += f"{self.floor_seconds:>11.3g}{self.seconds / self.floor_seconds:>10.2f}x"
        return "\n    ".join([f"{self.feature:<46}{cells}", *self.notes])


def format_target(description: str, is_met: bool) -> str:
    return f"target {'met' if is_met else 'MISSED'}: {description}"


def time_call[Result](function: Callable[[], Result]) -> tuple[float, Result]:
    """Returns the wall time of one call in seconds, and its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def measure_steady_seconds(function: Callable[[], object], duration: float = 1.5) -> float:
    """Returns the seconds per call in the fastest of three runs, of `duration` seconds in all.

    The minimum keeps noise from raising a floor.
    """
    time_call(function)
    call_count = max(1, int(duration / 3 / time_call(function)[0]))
    runs = (time_call(lambda: [function() for _ in range(call_count)])[0] for _ in range(3))
    return min(runs) / call_count


def measure_interleaved(*timers: Callable[[], float], round_count: int = 3) -> list[float]:
    """Returns each timer's minimum. They alternate, so a slow period affects all of them."""
    return np.min([[timer() for timer in timers] for _ in range(round_count)], axis=0).tolist()


def measure_forward_floor(model: Model) -> float:
    """Returns the model's seconds per image, on all devices, at the best of several batch sizes."""
    return make_forward_timer(model)()


def measure_gradient_floor(model: Model) -> float:
    """Returns the seconds per image of a forward and a backward pass to the images."""
    return make_gradient_timer(model)()


def make_forward_timer(
    model: Any, image_shape: tuple[int, ...] | None = None
) -> Callable[..., float]:
    """Returns a function that measures the forward floor at each call, as machine speeds drift.

    Args:
        model: A pytree classifier.
        image_shape: The HWC shape of its input, unless `model` is a `Model`.
    """
    image_shape = image_shape or model.architecture.image_shape
    return _make_timer(
        model, image_shape, lambda model, images: model(images).argmax(-1), batch_size_count=4
    )


def make_gradient_timer(model: Model) -> Callable[..., float]:
    """Returns a function that measures the gradient floor at each call."""
    gradient = jax.grad(lambda model, images: jax.nn.logsumexp(model(images)), argnums=1)
    image_shape = model.architecture.image_shape
    return _make_timer(model, image_shape, gradient, batch_size_count=5, pixel_divisor=4)


def _make_timer(
    model: Any,
    image_shape: tuple[int, ...],
    function: Callable,
    batch_size_count: int,
    pixel_divisor: int = 1,
) -> Callable[..., float]:
    """On a CPU, the floor is the faster of a plain `jax.jit` and our passes on Eigen's kernels."""
    mesh = sharding.make_local_mesh()
    is_cpu = jax.default_backend() == "cpu"
    optimized = sharding.shard_over_batch(apply_passes(function, mesh), mesh)
    programs = [jit_program(optimized, mesh, ynnpack_fusions=NO_FUSIONS)]
    if is_cpu:
        programs.append(jax.jit(sharding.shard_over_batch(function, mesh)))
    model = jax.device_put(model, sharding.make_replicated_sharding(mesh))

    def measure_per_image(program: Callable, batch_size: int, duration: float = 1.5) -> float:
        images = np.random.default_rng(0).random((batch_size, *image_shape), np.float32)
        images = jax.device_put(images, sharding.make_batch_sharding(mesh))
        return measure_steady_seconds(lambda: program(model, images), duration) / batch_size

    image_pixels = image_shape[0] * image_shape[1]
    min_batch_pixels = (2**15 if is_cpu else 2**22) // pixel_divisor
    min_batch_size = 1 << max(min_batch_pixels // image_pixels, 1).bit_length() - 1
    batch_sizes = [
        mesh.size * min_batch_size << exponent
        for exponent in range(batch_size_count)
        if (min_batch_size << exponent) * image_pixels <= 2**batch_size_count * min_batch_pixels
    ]
    candidates = list(itertools.product(programs, batch_sizes))
    fastest = min(candidates * 2, key=lambda candidate: measure_per_image(*candidate, 0.4))
    return functools.partial(measure_per_image, *fastest)
