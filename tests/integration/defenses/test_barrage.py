"""Barrages of mock transforms under every executor, JAX transformation and entry point."""

import os
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.cuda.trip_counts import record_steps
from jaxrobust import Threat, Transform, attack, predict
from jaxrobust.runtime.backend import use_profile
from tests.unit.defenses import helpers
from tests.unit.defenses.helpers import IMAGE_SHAPE, make_batch, make_mock_barrage


def make_mean_classifier(threshold):
    """Returns a classifier that predicts class 0 if the mean pixel exceeds `threshold`."""
    return lambda images: jnp.stack([images.mean((1, 2, 3)), jnp.full(len(images), threshold)], 1)


@pytest.mark.parametrize(
    ("executor", "tile_size", "wrapper"),
    [
        ("device", 50, "eager"),
        ("device", None, "nested_vmap"),
        ("device", None, "pmap"),
        ("device", None, "shard_map"),
        ("host", 1, "eager"),
        ("host", None, "nested_vmap"),
        ("host", None, "pmap"),
        ("host", None, "shard_map"),
        ("scheduled", 1, "eager"),
        ("scheduled", 50, "jit"),
        ("scheduled", None, "nested_vmap"),
        ("scheduled", None, "pmap"),
    ],
)
def test_barrage_matches_reference_outputs_and_gradients(executor, tile_size, wrapper):
    with helpers.use_executor(executor) as backend:
        barrage = make_mock_barrage(backend=backend, tile_size=tile_size)
        actual = helpers.compute_wrapped_results(barrage, wrapper)
    helpers.assert_results_close(actual, helpers.compute_reference_results())


@pytest.mark.parametrize("backend", ["device", "host"])
def test_barrage_matches_reference_with_unequal_tile_sizes(backend):
    extra = (*helpers.MOCK_TRANSFORMS, *(Transform(x, jnp.sin, group="linear") for x in "abcd"))
    barrage = make_mock_barrage(extra=extra, backend=backend)
    with use_profile("gpu"):
        actual = jax.jit(helpers.compute_outputs_and_gradients)(barrage, *make_batch(48))
    helpers.assert_results_close(actual, helpers.compute_reference_results(extra, 48))


def test_barrage_samples_same_parameters_in_both_passes_with_rbg_keys():
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 12)
    _, images = make_batch()
    compute_results = jax.jit(helpers.compute_outputs_and_gradients)
    actual = compute_results(make_mock_barrage(backend="host", tile_size=3), keys, images)
    helpers.assert_results_close(actual, compute_results(make_mock_barrage(), keys, images))


@pytest.mark.parametrize("wrapper", ["vmap", "shard_map"])
def test_gradient_sums_over_samples_of_broadcast_image(wrapper):
    keys, images = make_batch()
    barrage = make_mock_barrage(backend="host")
    apply_barrage = jax.vmap(barrage, (0, None))
    if wrapper == "shard_map":
        mesh = jax.sharding.Mesh(np.array(jax.devices()), "batch")
        apply_barrage = jax.shard_map(
            apply_barrage, mesh=mesh, in_specs=(jax.P("batch"), jax.P()), out_specs=jax.P("batch")
        )
    actual = jax.jit(jax.grad(lambda x: apply_barrage(keys[:, None], x).sum()))(images[:1])
    reference = helpers.make_reference_defense(barrage)
    expected = jax.jit(jax.grad(lambda x: reference(keys, x.repeat(12, axis=0)).sum()))(images[:1])
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("executor", ["host", "scheduled"])
def test_gradient_modes_differ_only_in_gradient(executor):
    with helpers.use_executor(executor) as backend:
        helpers.assert_gradient_modes_differ_only_in_gradient(backend)


@pytest.mark.parametrize("executor", ["host", "scheduled"])
def test_gradient_holds_search_result_constant(executor):
    with helpers.use_executor(executor) as backend:
        helpers.assert_gradient_holds_search_constant(backend)


@pytest.mark.numerical
def test_schedule_takes_fewer_steps_than_routing_by_position():
    for steps in record_steps(256, (8, 8, 3)):
        names = [step.name for step in steps]
        assert len(names) < 0.8 * 5 * 25
        for name in ("seam_carving", "total_variation", "wavelet", "nonlocal_means"):
            assert 1 <= names.count(name) <= 3


@pytest.mark.parametrize("capturing_function", ["device", "sampler"])
def test_predict_uses_new_value_captured_by_transform(capturing_function, key):
    state = {}
    transform = {
        "device": Transform("gain", lambda image: state["gain"] * image),
        "sampler": Transform("gain", lambda image, gain: gain * image, lambda *_: dict(state)),
    }[capturing_function]
    classifier = make_mean_classifier(0.25)
    images = np.full((1, *IMAGE_SHAPE), 0.5, np.float32)
    for gain, expected_label in ((0.9, 0), (0.1, 1)):
        state["gain"] = gain
        prediction = predict(classifier, images, key=key, defense=make_mock_barrage(1, transform))
        assert prediction.label[0] == expected_label


def test_attack_uses_new_backward_rule_of_transform(key):
    state = {}

    def apply_identity(image):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, cotangent: (state["sign"] * cotangent,))
        return identity(image)

    classifier = make_mean_classifier(0.45)
    images = np.full((1, *IMAGE_SHAPE), 0.5, np.float32)
    options = {"threat": Threat(linf=0.1), "attacks": "pgd", "checks": False, "key": key}
    barrage = make_mock_barrage(1, Transform("identity", apply_identity))
    for sign, expected_top1 in ((-1, 1), (1, 0)):
        state["sign"] = sign
        with warnings.catch_warnings(action="ignore"):
            result = attack(classifier, images, [0], defense=barrage, **options)
        assert result.rows[0]["top1"] == expected_top1


def test_predict_takes_plurality_of_two_votes_with_barrage(key):
    _, images = make_batch()
    barrage = make_mock_barrage(backend="host")
    classifier = make_mean_classifier(0.4)
    prediction = predict(classifier, images, key=key, defense=barrage, samples=2, rule="vote")
    assert set(prediction.scores[:, 0]) == {0, 0.5, 1}
    np.testing.assert_array_equal(prediction.label, prediction.scores[:, 0] == 0)


def test_predict_reuses_program_with_host_callback_for_new_k(key, caplog):
    _, images = make_batch()
    classifier = make_mean_classifier(0.4)
    options = {"key": key, "samples": 2, "rule": "vote"}
    predict(classifier, images, defense=make_mock_barrage(backend="host"), **options)
    with jax.log_compiles():
        predict(classifier, images, defense=make_mock_barrage(1, backend="host"), **options)
    assert "Compiling" not in caplog.text


def test_host_callback_does_not_deadlock_with_one_device_per_core():
    script = f"""
import jax, numpy as np
from jaxrobust import Barrage, Transform, predict
invert = Transform("invert", host=lambda x: 1 - x)
barrage = Barrage(1, without={helpers.BUILTIN_GROUPS}, extra=invert)
images = np.zeros((512, 32, 32, 3), np.float32)
predict(lambda x: x.mean((1, 2)), images, key=jax.random.key(0), defense=barrage, samples=2)
"""
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(min(os.cpu_count(), 8))}
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | variables, timeout=200, check=True
    )
