"""Packs the samples of many images into chunks, and keeps the devices busy.

Each image has a *job*: a generator that yields a `SampleRequest`, is sent the readouts of those
samples, and finally returns its result. A job receives only its image's samples, so its result does
not depend on the other images, the chunk size or the device count. A *batch job* does the work of
several images' jobs in lockstep, to amortise its NumPy calls. It must keep the images independent.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxrobust.runtime.rng import RngStream
from jaxrobust.sampling.forward import SAMPLE_INDEX_COLUMN, ForwardChunk, ForwardExecutor
from jaxrobust.validation import convert_to_float

MAX_REQUEST_SIZE = 2**16  # The samples in one request, which bounds the host's memory.
_MAX_PENDING_CHUNKS = 3  # The devices work on these while the host runs the jobs.
_QUEUED_CHUNKS = 2  # Samples for this many chunks are queued, so that some long requests remain.
_MAX_BATCH_SIZE = 64
_MAX_BATCH_VALUES = 2**18


class SampleRequest(NamedTuple):
    """Samples of one image. A sample's key derives from its image id, stream, step and index.

    Attributes:
        stream: The random stream.
        step: The step within the stream.
        size: The number of samples, from 1 to MAX_REQUEST_SIZE.
        parameters: The render function's parameters, with shape (size, parameters). None selects
            the executor's `neutral_parameters`.
        first_index: The index of the first sample. The others follow consecutively.
        indices: The index of each sample instead, with shape (size,), so that a search can reuse
            its noise.
    """

    stream: RngStream
    step: int
    size: int
    parameters: np.ndarray | None = None
    first_index: int = 0
    indices: np.ndarray | None = None


type Job[Result] = Generator[SampleRequest, np.ndarray, Result]
# The keys of its requests and readouts are positions in the batch. It returns a result for each.
type BatchJob[Result] = Generator[dict[int, SampleRequest], dict[int, np.ndarray], list[Result]]


def run_jobs[Result](
    executor: ForwardExecutor,
    images: np.ndarray,
    ids: np.ndarray,
    make_job: Callable[[int, np.ndarray], Job[Result]],
) -> Iterator[tuple[int, Result]]:
    """Runs `make_job(index, image)` for every image, and yields (index, result) as each finishes.

    Args:
        executor: Computes the samples.
        images: NHWC, as uint8 or floats. They are read and converted to float32 on demand.
        ids: The image ids, with shape (images,).
        make_job: Returns the job of one image. A job must make at least one request, and must not
            modify its image or its readouts.
    """

    def run_single_job(rows: slice, batch: np.ndarray) -> BatchJob[Result]:
        job = make_job(rows.start, batch[0])
        request = next(job)
        while True:
            readouts = yield {0: request}
            try:
                request = job.send(readouts[0])
            except StopIteration as finished:
                return [finished.value]

    return run_batch_jobs(executor, images, ids, run_single_job, batch_size=1)


def run_batch_jobs[Result](
    executor: ForwardExecutor,
    images: np.ndarray,
    ids: np.ndarray,
    make_job: Callable[[slice, np.ndarray], BatchJob[Result]],
    batch_size: int,
) -> Iterator[tuple[int, Result]]:
    """As `run_jobs`, with one `make_job(rows, images[rows])` for up to `batch_size` images.

    Each dictionary that a job yields must hold at least one request.
    """

    def start_batch(start: int) -> _RunningBatch[Result]:
        rows = slice(start, start + batch_size)
        batch = convert_to_float(
            np.asarray(images[rows]) if batch_size > 1 else images[start][None]
        )
        return _RunningBatch(start, ids[rows].tolist(), batch, make_job(rows, batch))

    return _Scheduler(executor, map(start_batch, range(0, len(ids), batch_size))).run()


def choose_batch_size(executor: ForwardExecutor, readout_values: int) -> int:
    """Returns a `batch_size` for a job that reads `readout_values` numbers for each request."""
    values_per_image = max(readout_values, math.prod(executor.image_shape))
    return min(max(_MAX_BATCH_VALUES // values_per_image, 1), _MAX_BATCH_SIZE)


def request_from_all(
    request: SampleRequest, image_count: int
) -> Generator[dict[int, SampleRequest], dict[int, np.ndarray], np.ndarray]:
    """In a batch job, makes one request of every image, and returns their stacked readouts."""
    readouts = yield dict.fromkeys(range(image_count), request)
    return np.array([readouts[position] for position in range(image_count)])


@dataclasses.dataclass(slots=True)
class _RunningBatch[Result]:
    """A batch job, and the readouts that have arrived for its `request_count` current requests."""

    first_index: int
    ids: list[int]
    images: np.ndarray
    job: BatchJob[Result]
    request_count: int = 0
    readouts: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(slots=True)
class _QueuedRequest[Result]:
    """The request of the image at `position` in `batch`, and its progress."""

    batch: _RunningBatch[Result]
    position: int
    request: SampleRequest
    dispatched_count: int = 0
    partial_readouts: list[np.ndarray] = dataclasses.field(default_factory=list)


# A request, its first row in a chunk, the row after its last, and whether these rows complete it.
type _Segment[Result] = tuple[_QueuedRequest[Result], int, int, bool]


class _RequestQueue[Result]:
    """The requests that have samples left to dispatch.

    A device takes `per_device_size` samples of at most `slot_count` requests, so a series of short
    requests would exhaust its slots while many of its rows are still padding. While a long request
    waits, short ones therefore get only half of the slots. Long ones fill the remaining rows.
    """

    def __init__(self, executor: ForwardExecutor) -> None:
        self._short_slot_count = executor.slot_count // 2
        self._min_long_size = executor.per_device_size / (
            executor.slot_count - self._short_slot_count
        )
        self._short_requests: collections.deque[_QueuedRequest[Result]] = collections.deque()
        self._long_requests: collections.deque[_QueuedRequest[Result]] = collections.deque()
        self.sample_count = 0

    def __len__(self) -> int:
        return len(self._short_requests) + len(self._long_requests)

    def push_request(self, queued: _QueuedRequest[Result]) -> None:
        """Adds a request. One that is partly dispatched precedes the others of its queue."""
        size = queued.request.size - queued.dispatched_count
        queue = self._long_requests if size >= self._min_long_size else self._short_requests
        if queued.dispatched_count:
            queue.appendleft(queued)
        else:
            queue.append(queued)
        self.sample_count += size

    def pop_request(self, slot: int) -> _QueuedRequest[Result] | None:
        """Removes and returns the request for `slot` of a device, or None if the queue is empty."""
        if slot < self._short_slot_count:
            queue = self._short_requests or self._long_requests
        else:
            queue = self._long_requests or self._short_requests
        if not queue:
            return None
        queued = queue.popleft()
        self.sample_count -= queued.request.size - queued.dispatched_count
        return queued


class _Scheduler[Result]:
    """Dispatches chunks of queued samples, and sends the readouts to their jobs."""

    def __init__(
        self, executor: ForwardExecutor, new_batches: Iterator[_RunningBatch[Result]]
    ) -> None:
        self._executor = executor
        self._new_batches = new_batches
        self._queue = _RequestQueue[Result](executor)
        self._slot_count = executor.slot_count * (executor.total_size // executor.per_device_size)
        self._pending_chunks: collections.deque[
            tuple[ForwardChunk, jax.Array, list[_Segment[Result]]]
        ]
        self._pending_chunks = collections.deque()
        # Page faults make a new chunk cost more than its packing, so finished ones are reused.
        self._free_chunks: list[ForwardChunk] = []
        self._neutral_parameters = executor.make_padding_chunk().parameters

    def run(self) -> Iterator[tuple[int, Result]]:
        self._dispatch_chunks()
        while self._pending_chunks:
            chunk, device_readouts, segments = self._pending_chunks.popleft()
            chunk_readouts = np.asarray(device_readouts)
            self._free_chunks.append(chunk)
            for queued, start, stop, ends_request in segments:
                readouts = chunk_readouts[start:stop]
                if not ends_request:
                    queued.partial_readouts.append(readouts)
                    continue
                if queued.partial_readouts:
                    readouts = np.concatenate([*queued.partial_readouts, readouts])
                batch = queued.batch
                batch.readouts[queued.position] = readouts
                if len(batch.readouts) < batch.request_count:
                    continue
                try:
                    requests = batch.job.send(batch.readouts)
                except StopIteration as finished:
                    yield from enumerate(finished.value, batch.first_index)
                else:
                    self._enqueue_requests(batch, requests)
            self._dispatch_chunks()

    def _enqueue_requests(
        self, batch: _RunningBatch[Result], requests: dict[int, SampleRequest]
    ) -> None:
        batch.request_count = len(requests)
        batch.readouts = {}
        for position, request in requests.items():
            self._queue.push_request(_QueuedRequest(batch, position, request))

    def _dispatch_chunks(self) -> None:
        """Dispatches chunks. One that would need padding waits while pending ones may add to it."""
        while len(self._pending_chunks) < _MAX_PENDING_CHUNKS:
            if not self._admit_batches() and (self._pending_chunks or not self._queue):
                return
            chunk = (
                self._free_chunks.pop()
                if self._free_chunks
                else self._executor.make_padding_chunk()
            )
            segments = self._pack_chunk(chunk)
            readouts, _ = self._executor(chunk)
            readouts.copy_to_host_async()
            self._pending_chunks.append((chunk, readouts, segments))

    def _admit_batches(self) -> bool:
        """Starts jobs until the queue is full; returns whether it fills a chunk's rows or slots."""
        queue = self._queue
        size = self._executor.total_size
        while queue.sample_count < _QUEUED_CHUNKS * size and len(queue) < self._slot_count:
            if (batch := next(self._new_batches, None)) is None:
                break
            self._enqueue_requests(batch, next(batch.job))
        return queue.sample_count >= size or len(queue) >= self._slot_count

    def _pack_chunk(self, chunk: ForwardChunk) -> list[_Segment[Result]]:
        """Moves samples from the queue into `chunk`. The remaining rows are padding."""
        executor = self._executor
        queue = self._queue
        segments: list[_Segment[Result]] = []
        # For each run of rows: its length, then its row of `chunk.samples`, with the row's
        # position subtracted from the sample index.
        runs: list[tuple[int, ...]] = []
        explicit_indices: list[tuple[int, np.ndarray]] = []
        chunk.parameters[:] = self._neutral_parameters
        for device, start in enumerate(range(0, executor.total_size, executor.per_device_size)):
            device_stop = start + executor.per_device_size
            for slot in range(executor.slot_count):
                if start == device_stop or (queued := queue.pop_request(slot)) is None:
                    break
                stream, step, size, parameters, first_index, indices = queued.request
                offset = queued.dispatched_count
                count = min(size - offset, device_stop - start)
                image_id = queued.batch.ids[queued.position]
                chunk.images[device * executor.slot_count + slot] = queued.batch.images[
                    queued.position
                ]
                runs.append((count, slot, stream, image_id, step, first_index + offset - start))
                if parameters is not None:
                    chunk.parameters[start : start + count] = parameters[offset : offset + count]
                if indices is not None:
                    explicit_indices.append((start, indices[offset : offset + count]))
                queued.dispatched_count += count
                ends_request = queued.dispatched_count == size
                segments.append((queued, start, start + count, ends_request))
                start += count
                if not ends_request:
                    queue.push_request(queued)
            runs.append((device_stop - start, 0, 0, 0, 0, 0))  # Padding.
        table = np.array(runs, np.int32)
        chunk.samples[:] = table[:, 1:].repeat(table[:, 0], axis=0)
        chunk.samples[:, SAMPLE_INDEX_COLUMN] += np.arange(executor.total_size, dtype=np.int32)
        for start, indices in explicit_indices:
            chunk.samples[start : start + len(indices), SAMPLE_INDEX_COLUMN] = indices
        return segments
