"""A trace's fingerprint never lets one compilation serve two different programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core

from jaxrobust import Smoothing
from jaxrobust.ops.pallas import launch
from jaxrobust.runtime.fingerprint import KERNEL_PREFIX
from jaxrobust.runtime.tracing import (
    FingerprintedFunction,
    fingerprint_forward,
    make_probe_gradient,
)

IMAGES = np.full((1, 4, 4, 1), 0.5, "f4")
RAMP = np.linspace(0, 1, 4, dtype="f4")


def get_identity(function):
    return fingerprint_forward(function, IMAGES)[0]


def bind_with_parameter(x, parameter):
    primitive = core.Primitive("custom")
    primitive.def_abstract_eval(lambda x, **_: x)
    return primitive.bind(x, parameter=parameter)


@pytest.mark.parametrize("parameter", [object(), abs, (1, lambda: 0)], ids=type)
def test_fingerprint_is_none_for_parameter_of_unknown_type(parameter):
    assert get_identity(lambda x: bind_with_parameter(x, parameter)) is None


def test_fingerprint_separates_values_that_stored_digest_omits():
    first, repeated, second = (
        get_identity(lambda x, y=y: bind_with_parameter(x, frozenset([y]))) for y in (1, 1, 2)
    )
    assert first == repeated != second
    assert first.digest == second.digest


@pytest.mark.parametrize(
    ("function", "first", "second"),
    [
        (jnp.multiply, RAMP[:, None, None], RAMP[None, :, None]),
        (jnp.multiply, np.full(1, 255, "u1"), np.full(1, -1, "i1")),
        (lambda x, mode: x.at[np.array([9])].set(1.0, mode=mode), "clip", "drop"),
    ],
    ids=["shape", "dtype", "option"],
)
def test_fingerprint_separates_equal_bytes_with_different_meaning(function, first, second):
    identities = [get_identity(lambda x, y=y: function(x, y)) for y in (first, first, second)]
    assert identities[0] == identities[1] != identities[2]


def test_fingerprint_of_builtin_kernel_ignores_closures_but_not_static_values():
    def get_kernel_identity(factor):
        def run_kernel(x):
            return bind_with_parameter(factor * x, lambda: 0)

        run_kernel.__name__ = KERNEL_PREFIX + "test"
        return get_identity(jax.jit(run_kernel))

    assert launch.KERNEL_PREFIX == KERNEL_PREFIX
    assert get_kernel_identity(2) == get_kernel_identity(2) != get_kernel_identity(3)


def test_common_layers_and_their_gradients_are_cacheable(key):
    def apply_layers(images):
        images = Smoothing(pixel=0.1, blur=1, translation=1)(key, images)
        images = jax.checkpoint(jax.nn.relu, policy=jax.checkpoint_policies.dots_saveable)(images)
        pooled = jax.lax.reduce_window(
            images, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1,) * 4, "SAME"
        )
        return jax.lax.map(jax.nn.softmax, pooled)

    assert get_identity(apply_layers) is not None
    assert get_identity(make_probe_gradient(apply_layers)) is not None


def test_fingerprinted_functions_differ_after_captured_value_changes():
    state = {"factor": 2.0}

    def scale_images(images):
        return state["factor"] * images

    before = FingerprintedFunction.from_trace(scale_images, IMAGES)
    assert before in {FingerprintedFunction.from_trace(scale_images, IMAGES)}
    state["factor"] = 3.0
    assert before != FingerprintedFunction.from_trace(scale_images, IMAGES)


def test_fingerprinted_functions_differ_if_identity_is_unknown():
    def bind_unknown(images):
        return bind_with_parameter(images, abs)

    first, second = (FingerprintedFunction.from_trace(bind_unknown, IMAGES) for _ in range(2))
    assert first.identity is None
    assert first != second
