import jax
import numpy as np
import pytest
from jax.tree_util import Partial

from jaxrobust import predict
from jaxrobust.runtime.backend import use_profile
from jaxrobust.sampling import forward
from jaxrobust.sampling.forward import SLOT_COLUMN, ForwardExecutor
from tests.unit.sampling.helpers import OUT_OF_MEMORY, UNIT_NOISE, flatten_images


class FailedBuffer:
    def __array__(self, *_, **__):
        raise OUT_OF_MEMORY


@pytest.mark.parametrize("stage", ["compile", "run"])
def test_predict_halves_chunk_after_out_of_memory_error(stage, key, rng, monkeypatch):
    images = rng.random((3, 2, 2, 1), "f4")
    options = {"key": key, "defense": UNIT_NOISE, "samples": 20}
    expected = predict(flatten_images, images, chunk_size=4, **options)
    dispatch_chunk = ForwardExecutor.__call__

    def dispatch_with_limit(executor, chunk):
        if executor.per_device_size <= 4:
            return dispatch_chunk(executor, chunk)
        if stage == "compile":
            raise OUT_OF_MEMORY
        return FailedBuffer(), FailedBuffer()

    monkeypatch.setattr(ForwardExecutor, "__call__", dispatch_with_limit)
    with pytest.warns(UserWarning, match="Retrying with chunk_size=[48]"):
        actual = predict(flatten_images, images, chunk_size=16, **options)
    np.testing.assert_array_equal(actual.scores, expected.scores)


def test_executor_reads_correct_images_when_transfers_are_trimmed(key, rng, monkeypatch, caplog):
    monkeypatch.setattr(forward, "_SMALL_TRANSFER_VALUES", 0)
    options = {"typical_request_size": 1, "chunk_size": 32, "readout": abs}
    with use_profile("gpu"):
        executor = ForwardExecutor(Partial(flatten_images), None, key, (2, 2, 1), **options)
        rows = np.arange(executor.total_size)
        first_slots = rows // executor.per_device_size * executor.slot_count
        for used_slot_count in (1, 2, 3, 8, 9, 32):
            chunk = executor.make_padding_chunk()
            chunk.images[:] = rng.random(chunk.images.shape)
            chunk.samples[:, SLOT_COLUMN] = rows % used_slot_count
            with jax.log_compiles():
                actual, _ = executor(chunk)
            expected = flatten_images(chunk.images[first_slots + rows % used_slot_count])
            np.testing.assert_array_equal(actual, expected)
    compilations = [message for message in caplog.messages if message.startswith("Compiling")]
    assert all("_pad_slots" in message for message in compilations)
