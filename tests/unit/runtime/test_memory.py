import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrobust import InputError
from jaxrobust.runtime import memory
from tests.unit.sampling.helpers import OUT_OF_MEMORY


def test_estimate_peak_bytes_counts_live_activations_but_not_weights():
    weights = np.ones((10, 1000), "f4")

    def apply_layers(x):
        hidden = jax.jit(lambda x, w: x @ (2 * w))(x, weights)
        return jnp.sin(jnp.sin(hidden)).sum() + hidden.sum()

    assert memory.estimate_peak_bytes(jax.make_jaxpr(apply_layers)(np.ones(10, "f4"))) == 3 * 4000


@pytest.mark.filterwarnings("ignore:The device ran out")
def test_retry_raises_input_error_if_one_sample_does_not_fit():
    sizes = []

    def raise_out_of_memory(chunk_size):
        sizes.append(chunk_size)
        raise OUT_OF_MEMORY

    with pytest.raises(InputError, match="one sample of the model"):
        memory.retry_with_smaller_chunks(raise_out_of_memory, 5)
    assert sizes == [5, 2, 1]


@pytest.mark.parametrize("message", ["INTERNAL: bug", "RESOURCE_EXHAUSTED: Shared memory limit"])
def test_retry_propagates_errors_that_smaller_chunk_cannot_fix(message):
    def raise_error(_):
        raise jax.errors.JaxRuntimeError(message)

    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        memory.retry_with_smaller_chunks(raise_error, 8)
