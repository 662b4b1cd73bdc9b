"""The values and gradients of chains. tests/integration/defenses has the other combinations."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrobust import Transform
from tests.unit.defenses import helpers
from tests.unit.defenses.helpers import IMAGE_SHAPE, make_batch, make_mock_barrage


@pytest.mark.parametrize(
    ("executor", "tile_size", "wrapper"),
    [("device", None, "jit"), ("host", 3, "vmap"), ("scheduled", None, "shard_map")],
)
def test_barrage_matches_reference_outputs_and_gradients(executor, tile_size, wrapper):
    with helpers.use_executor(executor) as backend:
        barrage = make_mock_barrage(backend=backend, tile_size=tile_size)
        actual = helpers.compute_wrapped_results(barrage, wrapper)
    helpers.assert_results_close(actual, helpers.compute_reference_results())


def test_gradient_modes_differ_only_in_gradient():
    helpers.assert_gradient_modes_differ_only_in_gradient("device")


def test_gradient_holds_search_result_constant():
    helpers.assert_gradient_holds_search_constant("device")


def test_barrage_runs_only_selected_transforms_under_vmap():
    calling_threads = []

    def record_call(image):
        calling_threads.append(threading.current_thread())
        return image

    def record_device_call(image):
        return jax.pure_callback(record_call, jax.ShapeDtypeStruct(image.shape, image.dtype), image)

    extra = [
        Transform("first", host=record_call),
        Transform("second", record_device_call),
        Transform("third", host=record_call),
    ]
    keys, images = make_batch()
    barrage = make_mock_barrage(2, extra, tile_size=1)
    jax.vmap(barrage)(keys.reshape(3, 4), images.reshape(3, 4, *IMAGE_SHAPE)).block_until_ready()
    assert len(calling_threads) == 2 * 12
    assert len(set(calling_threads)) > 1


def test_backward_pass_does_not_repeat_search():
    searches = []

    def search_image(image):
        jax.debug.callback(lambda: searches.append(1))
        return jnp.argmax(image)

    roll = Transform("roll", helpers.roll_image, search=search_image)
    barrage = make_mock_barrage(2, [helpers.SCALE, roll], tile_size=1)
    jax.block_until_ready(helpers.compute_wrapped_results(barrage, "jit"))
    jax.effects_barrier()
    assert len(searches) == 12


def test_barrage_returns_nan_outputs_and_gradients_for_traced_image_out_of_range():
    keys, images = make_batch()
    images[0] = 4 * images[0] - 2
    images[1] = 1 + 5e-6  # Within the tolerance for rounding.
    with helpers.use_executor("device"):
        results = jax.jit(helpers.compute_outputs_and_gradients)(make_mock_barrage(), keys, images)
    for result in map(np.asarray, results):
        assert np.isnan(result[0]).all()
        assert np.isfinite(result[1:]).all()


def test_clipping_keeps_gradient_at_zero_and_one(key):
    barrage = make_mock_barrage(3, [Transform(name, lambda x: x + 2e-7) for name in "abc"])
    images = np.float32(np.arange(60).reshape(1, *IMAGE_SHAPE) % 2)
    np.testing.assert_array_equal(jax.jit(jax.grad(lambda x: barrage(key, x).sum()))(images), 1)
