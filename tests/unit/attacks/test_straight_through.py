"""`with_straight_through` keeps a function's values, and replaces the derivative of rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrobust.attacks.straight_through import with_straight_through

QUANTIZERS = {
    "round": jnp.round,
    "ceil": jnp.ceil,
    "cast": lambda x: x.astype(jnp.uint8).astype(jnp.float32),
    "floor_in_scan": lambda x: jax.lax.map(jnp.floor, x),
}


@pytest.mark.parametrize("quantize", QUANTIZERS.values(), ids=QUANTIZERS)
def test_quantizer_keeps_values_and_gets_identity_derivative(quantize):
    def compute_loss(values):
        return jnp.square(quantize(10 * values)).sum()

    values = np.float32([0.12, 0.58])
    loss, gradient = jax.jit(jax.value_and_grad(with_straight_through(compute_loss)))(values)
    levels = np.asarray(quantize(10 * values))
    assert loss == np.square(levels).sum()
    np.testing.assert_allclose(gradient, 20 * levels)
