"""The samples per second that one host thread can schedule for eight devices.

usage: python -m benchmarks.host_ceiling [--failure_rate 0.02] [--chunk_size 1024] [JOB ...]

The classifier's program is replaced by precomputed readouts, and the arc-length bound's by an empty
program with the same arguments and recorded results. Everything else is timed, in CPU time of the
process, except for tracing and compiling. The figures are ceilings, not the speed of any device.
"""

import argparse
import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.tree_util import Partial
from skimage import data, transform

from benchmarks.timing import format_target
from jaxrobust import Smoothing, Threat, certify, predict
from jaxrobust.attacks.scoring import CandidateScorer, LabeledBatch
from jaxrobust.certification.geometric import arc_length
from jaxrobust.data import load_dataset
from jaxrobust.sampling.aggregation import compute_scores
from jaxrobust.sampling.ensemble import Ensemble
from jaxrobust.sampling.forward import ForwardChunk, ForwardExecutor

DEVICE_COUNT = 8
_CLASS_COUNT = 10
_DISTINCT_IMAGE_COUNT = 64  # They repeat, so that few arc lengths have to be computed.
_TARGET_RATE = 1.5e6


class JobResult(NamedTuple):
    """What a job computed. `certified` is None unless it is a certification."""

    forward_passes: np.ndarray
    certified: np.ndarray | None = None


class Measurement(NamedTuple):
    """One run of a job. `capacity` is the number of rows in its chunks, padding included."""

    outcome: JobResult
    cpu_seconds: float
    capacity: int


class _HostReadouts(np.ndarray):
    def copy_to_host_async(self) -> None:
        pass


@dataclasses.dataclass
class InstantDevice:
    """Replaces `ForwardExecutor.__call__` by votes for class 0, or for class 1 at `failure_rate`.

    With `dispatches`, each chunk is also passed to an empty program on all devices.
    """

    failure_rate: float
    dispatches: bool = False
    setup_seconds: float = 0.0
    capacity: int = 0

    @contextlib.contextmanager
    def install(self) -> Iterator[None]:
        initialize = ForwardExecutor.__init__
        call = ForwardExecutor.__call__
        rng = np.random.default_rng(0)
        votes = (rng.random(2**20) < self.failure_rate).astype(np.int32)
        scores = np.asarray(compute_scores(4 * np.eye(_CLASS_COUNT, dtype=np.float32)))[votes]
        pools = {}

        def initialize_untimed(executor: ForwardExecutor, *args: Any, **kwargs: Any) -> None:
            start = time.process_time()
            with mock.patch.object(ForwardExecutor, "__call__", call):
                initialize(executor, *args, **kwargs)
                readouts = np.asarray(executor(executor.make_padding_chunk())[0])
            pools[id(executor)] = votes if readouts.ndim == 1 else scores
            self.setup_seconds += time.process_time() - start

        def call_instantly(
            executor: ForwardExecutor, chunk: ForwardChunk
        ) -> tuple[np.ndarray, None]:
            if self.dispatches:
                np.asarray(_make_empty_chunk_program()(chunk))
            self.capacity += executor.total_size
            pool = pools[id(executor)]
            first = rng.integers(len(pool) - executor.total_size)
            return pool[first : first + executor.total_size].view(_HostReadouts), None

        with mock.patch.multiple(
            ForwardExecutor, __init__=initialize_untimed, __call__=call_instantly
        ):
            yield


@functools.cache
def _make_empty_chunk_program() -> Callable[[ForwardChunk], jax.Array]:
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()), ("batch",))
    sharding = jax.NamedSharding(mesh, jax.P("batch"))
    return jax.jit(lambda chunk: chunk.samples[:, 0], in_shardings=sharding, keep_unused=True)


class RecordedProgram:
    """Runs a compiled program until `restart_replay`, and then replays its results in order.

    A replayed call still dispatches its array arguments, to a program that computes nothing.
    """

    def __init__(self, program: Callable[..., jax.Array]) -> None:
        self._program, self._results, self._distinct_results = program, [], {}
        self._replay: Iterator[jax.Array] | None = None
        self._empty_program = jax.jit(lambda *_: np.int32(0), keep_unused=True)

    def __call__(self, *args: Any) -> jax.Array:
        arrays = [x for x in args if isinstance(x, np.ndarray | jax.Array)]
        self._empty_program(*arrays)
        if self._replay is not None:
            return next(self._replay)
        digest = hash(tuple(np.asarray(x).tobytes() for x in arrays))
        if digest not in self._distinct_results:
            self._distinct_results[digest] = self._program(*args)
        self._results.append(self._distinct_results[digest])
        return self._results[-1]

    def restart_replay(self) -> None:
        # An array caches its host copy, so each replay needs new arrays.
        self._replay = iter(jax.block_until_ready([result + 0 for result in self._results]))


def measure_job(job: Callable[[], JobResult], device: InstantDevice, repeats: int) -> Measurement:
    """Runs `job` once to compile and record, and returns the fastest of `repeats` more runs."""
    speed_bound = RecordedProgram(arc_length._measure_block)
    measurements = []
    for _ in range(1 + repeats):
        current = dataclasses.replace(device)
        with current.install(), mock.patch.object(arc_length, "_measure_block", speed_bound):
            start = time.process_time()
            outcome = job()
            seconds = time.process_time() - start - current.setup_seconds
        measurements.append(Measurement(outcome, seconds, current.capacity))
        speed_bound.restart_replay()
    return min(measurements[1:], key=lambda measurement: measurement.cpu_seconds)


def load_digits(count: int) -> np.ndarray:
    """Returns `count` embedded 28 px digits as uint8."""
    images = np.asarray(load_dataset("digits:test").images)
    return images[np.arange(count) % _DISTINCT_IMAGE_COUNT]


@functools.cache
def load_crops(count: int) -> np.ndarray:
    """Returns `count` 32 px crops of scikit-image's photographs, resized to 64 px, as uint8."""
    sources = (data.astronaut(), data.chelsea(), data.coffee(), data.rocket())
    photographs = [np.uint8(255 * transform.resize(source, (64, 64))) for source in sources]
    corners = np.random.default_rng(0).integers(33, size=(_DISTINCT_IMAGE_COUNT, 2))
    crops = [photographs[i % 4][y : y + 32, x : x + 32] for i, (y, x) in enumerate(corners)]
    return np.stack(crops)[np.arange(count) % _DISTINCT_IMAGE_COUNT]


def _read_first_pixels(images: jax.Array) -> jax.Array:
    return images[:, 0, :_CLASS_COUNT, 0]


_MODEL = Partial(_read_first_pixels)


def run_certify(threat: Threat, sigma: float, images: np.ndarray, chunk_size: int) -> JobResult:
    smoothing = Smoothing(pixel=sigma, disc=bool(threat.rotation))
    options = {"key": jax.random.key(0), "chunk_size": chunk_size}
    result = certify(_MODEL, images, threat=threat, smoothing=smoothing, **options)
    return JobResult(result.forward_passes, result.certified)


def run_predict(rule: str, samples: int, images: np.ndarray, chunk_size: int) -> JobResult:
    options = {"key": jax.random.key(0), "defense": Smoothing(pixel=0.25), "chunk_size": chunk_size}
    return JobResult(predict(_MODEL, images, rule=rule, samples=samples, **options).forward_passes)


def run_scoring(ensemble: Ensemble, repeats: int, images: np.ndarray, chunk_size: int) -> JobResult:
    scorer = CandidateScorer(
        _MODEL,
        Smoothing(pixel=0.25),
        jax.random.key(0),
        images.shape,
        ensemble=ensemble,
        repeat_count=repeats,
        chunk_size=chunk_size,
    )
    count = len(images)
    batch = LabeledBatch(images, np.zeros(count, int), None, np.arange(count))
    scorer.score_candidates(batch, [images])
    return JobResult(np.full(count, ensemble.samples * repeats))


class Job(NamedTuple):
    """`run` takes the images and the chunk size."""

    run: Callable[[np.ndarray, int], JobResult]
    load_images: Callable[[int], np.ndarray]
    image_count: int


JOBS = {
    "digits_rotation": Job(Partial(run_certify, Threat(rotation=50), 0.25), load_digits, 512),
    "photos_rotation": Job(Partial(run_certify, Threat(rotation=10), 0.05), load_crops, 512),
    "photos_l2": Job(Partial(run_certify, Threat(l2=0.25), 0.25), load_crops, 2000),
    "predict_vote": Job(Partial(run_predict, "vote", 1000), load_crops, 2000),
    "predict_mean": Job(Partial(run_predict, "mean", 20), load_crops, 10_000),
    "score_vote": Job(Partial(run_scoring, Ensemble(100, "vote", 0.001), 10), load_crops, 512),
    "score_mean": Job(Partial(run_scoring, Ensemble(20, "mean", None), 10), load_crops, 2000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", choices=JOBS, help="the default is all of them")
    parser.add_argument("--failure_rate", type=float, nargs="+", default=[0.02])
    parser.add_argument("--chunk_size", type=int, default=1024, help="samples per device")
    parser.add_argument("--images", type=int, help="the default depends on the job")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--dispatch", action="store_true", help="also time passing chunks to JAX")
    options = parser.parse_args()
    os.environ.setdefault("JAXROBUST_PROFILE", "gpu")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICE_COUNT)
    for name in options.jobs or JOBS:
        job = JOBS[name]
        images = job.load_images(options.images or job.image_count)
        run = functools.partial(job.run, images, options.chunk_size)
        for failure_rate in options.failure_rate:
            device = InstantDevice(failure_rate, options.dispatch)
            (passes, certified), seconds, capacity = measure_job(run, device, options.repeats)
            rate = passes.sum() / seconds
            line = (
                f"{name}, {failure_rate:.0%} failures: {rate:,.0f} samples per host CPU-second, "
                f"{1000 * seconds / len(images):.3f} ms and {passes.mean():,.1f} passes per image, "
                f"chunks {passes.sum() / capacity:.0%} full"
            )
            if certified is not None:
                line += f", {certified.mean():.1%} certified"
            if certified is not None and failure_rate == 0.02:
                line += f"; {format_target(f'{_TARGET_RATE:,.0f} a second', rate >= _TARGET_RATE)}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
