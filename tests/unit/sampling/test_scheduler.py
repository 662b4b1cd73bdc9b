from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from jaxrobust.runtime.rng import RngStream, derive_sample_key
from jaxrobust.sampling import forward
from jaxrobust.sampling.forward import ForwardExecutor
from jaxrobust.sampling.scheduler import SampleRequest, run_jobs
from tests.unit.sampling.helpers import BLANK, UNIT_NOISE, flatten_images

REQUESTS = [
    SampleRequest(RngStream.SELECT, 0, 5),
    SampleRequest(RngStream.CERTIFY, 0, 1),
    SampleRequest(RngStream.CERTIFY, 1, 9),
    SampleRequest(RngStream.CERTIFY, 1, 2, first_index=9),
]


def make_pixel_executor(key, chunk_size, has_few_slots=False, **options):
    """Returns an executor whose readouts are the absolute values of the noisy pixels."""
    options = {"typical_request_size": 50, "chunk_size": chunk_size, "readout": abs} | options
    small_transfer_values = 0 if has_few_slots else forward._SMALL_TRANSFER_VALUES
    with mock.patch.object(forward, "_SMALL_TRANSFER_VALUES", small_transfer_values):
        return ForwardExecutor(Partial(flatten_images), UNIT_NOISE, key, (4, 4, 1), **options)


def collect_readouts(_index, _image):
    readouts = []
    for request in REQUESTS:
        readouts.append((yield request))
    return np.concatenate(readouts)


@jax.jit
def compute_expected_readouts(key, image, image_id):
    counters = np.array(
        [
            (request.stream, request.step, request.first_index + offset)
            for request in REQUESTS
            for offset in range(request.size)
        ]
    )
    streams, steps, indices = counters.T
    keys = jax.vmap(derive_sample_key, (None, 0, None, 0, 0))(
        key, streams, image_id, steps, indices
    )
    return abs(flatten_images(UNIT_NOISE(keys, jnp.repeat(image[None], len(keys), 0))))


def measure_occupancy(executor, request_sizes):
    """Returns the fraction of chunk rows that are not padding, for sizes (images, steps)."""

    def request_samples(index, _image):
        for step, size in enumerate(request_sizes[index]):
            yield SampleRequest(RngStream.CERTIFY, step, size)

    image_count = len(request_sizes)
    images = BLANK.repeat(image_count, 0)
    options = {"autospec": True, "side_effect": ForwardExecutor.__call__}
    with mock.patch.object(ForwardExecutor, "__call__", **options) as dispatch:
        results = list(run_jobs(executor, images, np.arange(image_count), request_samples))
    assert len(results) == image_count
    return request_sizes.sum() / (dispatch.call_count * executor.total_size)


@pytest.mark.numerical
@pytest.mark.parametrize(
    ("chunk_size", "has_few_slots"), [(1, True), (7, True), (64, True), (64, False)]
)
def test_samples_are_distinct_and_independent_of_chunks(chunk_size, has_few_slots, key, rng):
    images = np.float32(rng.random((40, 4, 4, 1)))
    ids = np.arange(40) * 3
    executor = make_pixel_executor(key, chunk_size, has_few_slots)
    actual = dict(run_jobs(executor, images, ids, collect_readouts))
    for index in (0, 21, 39):
        expected = compute_expected_readouts(key, images[index], ids[index])
        np.testing.assert_allclose(actual[index], expected, atol=1e-6)
    noise = [readouts for _, readouts in run_jobs(executor, 0 * images, ids, collect_readouts)]
    assert len(np.unique(np.concatenate(noise), axis=0)) == 40 * 17


def test_scheduler_fills_chunks_for_unequal_request_sizes(key, rng):
    request_sizes = rng.geometric(0.01, (100, 4))
    assert measure_occupancy(make_pixel_executor(key, 64), request_sizes) > 0.97


def test_scheduler_fills_chunks_despite_many_short_requests(key):
    executor = make_pixel_executor(key, 200, has_few_slots=True)
    assert measure_occupancy(executor, np.tile([1, 300, 1, 1, 1, 1], (300, 1))) > 0.9


def test_running_jobs_are_bounded_by_slot_count(key):
    executor = make_pixel_executor(key, 200, has_few_slots=True)
    running = set()

    def count_running_jobs(index, _image):
        running.add(index)
        yield SampleRequest(RngStream.CERTIFY, 0, 1)
        running.remove(index)
        return len(running)

    counts = dict(run_jobs(executor, BLANK.repeat(500, 0), np.arange(500), count_running_jobs))
    assert max(counts.values()) <= 4 * executor.slot_count * jax.local_device_count()


@pytest.mark.numerical
def test_reused_chunks_reset_parameters_and_indices(key):
    executor = make_pixel_executor(
        key, 4, typical_request_size=4, render=Partial(jnp.add), neutral_parameters=(0.5,)
    )
    indices = np.arange(30)[::-1]

    def request_twice(_index, _image):
        parameters = np.full((30, 1), 99)
        shifted = yield SampleRequest(RngStream.SEARCH, 0, 30, parameters, indices=indices)
        neutral = yield SampleRequest(RngStream.SEARCH, 0, 30)
        return shifted, neutral

    ((_, (shifted, neutral)),) = run_jobs(executor, BLANK, np.arange(1), request_twice)
    np.testing.assert_allclose(abs(shifted[indices] - 98.5), neutral, atol=1e-4)
