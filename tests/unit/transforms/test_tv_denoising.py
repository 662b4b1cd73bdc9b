import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrobust.transforms import tv_denoising
from tests.unit.transforms.helpers import compile_denoiser, jit_unoptimized, make_value_and_vjp

pytestmark = pytest.mark.numerical

count_updates = jit_unoptimized(tv_denoising.count_updates)


def run_chambolle(image, weight, per_channel, update_counts):
    """Applies `update_counts` updates to each channel, in code that autodiff can differentiate."""
    axes = (0, 1) if per_channel else (0, 1, 2)

    def compute_estimate(field):
        return image - sum(jnp.diff(field[axis], axis=axis, prepend=0) for axis in axes)

    def update_field(field, iteration):
        u = compute_estimate(field)
        differences = jnp.stack(
            [jnp.diff(u, axis=axis, append=u.take(jnp.array([-1]), axis)) for axis in axes]
        )
        step_size = (iteration < update_counts) / (2 * len(axes))
        norm = jnp.sqrt((differences**2).sum(0) + 1e-30)
        return (field - step_size * differences) / (1 + step_size * norm / weight), None

    field, _ = jax.lax.scan(update_field, jnp.zeros((len(axes), *image.shape)), jnp.arange(200))
    return compute_estimate(field)


@pytest.mark.parametrize(("weight", "per_channel"), [(0.1, True), (0.6, False)])
def test_total_variation_has_gradient_of_its_iterations(weight, per_channel, photograph, cotangent):
    parameters = {"weight": weight, "per_channel": per_channel}
    update_counts = np.asarray(count_updates(photograph, weight, per_channel))
    if per_channel:
        assert len(set(update_counts)) > 1
    else:
        assert update_counts[0] > 32  # A segment then starts between two checkpoints.
    oracle = functools.partial(run_chambolle, update_counts=update_counts, **parameters)
    expected = jit_unoptimized(make_value_and_vjp(oracle))(photograph, cotangent)
    actual = compile_denoiser("total_variation")(photograph, cotangent, **parameters)
    np.testing.assert_allclose(actual, expected, atol=2e-4)
