"""Certificates' arithmetic under the worst float32 errors in JAX's accuracy table.

The table is at https://docs.jax.dev/en/latest/accuracy.html. TPU v2 to v5e have every maximum.
"""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrobust import Smoothing
from jaxrobust.certification.geometric.rounding_error import (
    EPSILON,
    bound_rendering_error,
    bound_source_error,
)
from jaxrobust.certification.geometric.warps import Rotation, Scaling
from jaxrobust.defenses.distributions import Exponential, Laplace
from jaxrobust.runtime.backend import use_profile
from jaxrobust.transforms import geometric, spectral_blur
from tests.unit.certification.geometric.helpers import render_float32, render_float64

pytestmark = pytest.mark.numerical

# Errors in ULPs, by default and with accuracy=HIGHEST. The host adds 0.5 to those of sin and cos.
ULP_ERRORS = {
    lax.div_p: (198, 198),
    lax.sin_p: (3, 3),
    lax.cos_p: (3, 3),
    lax.exp_p: (116, 2),
    lax.expm1_p: (1772, 2),
    lax.log1p_p: (4034, 4034),
}
WARPS = [Rotation(-360, 360), Scaling(0.1, 3)]
with_each_sign = pytest.mark.parametrize("sign", [-1, 1])


def inject_errors(function, sign):
    """Returns `function`, jitted, with each primitive of ULP_ERRORS off by `sign` * its error."""

    def bind_with_error(bind, errors, *operands, **parameters):
        exact = bind(*operands, **parameters)
        if exact.dtype != np.float32:
            return exact
        ulp_count = sign * errors[parameters.get("accuracy") == lax.AccuracyMode.HIGHEST]
        value = lax.stop_gradient(exact)
        return exact + jnp.where(value == 0, 0, ulp_count * jnp.spacing(value))

    @jax.jit
    def call_with_errors(*arguments):
        # disable_jit inlines nested functions, so that no cached trace has or lacks the errors.
        with jax.disable_jit(), contextlib.ExitStack() as patches:
            for primitive, errors in ULP_ERRORS.items():
                bind = functools.partial(bind_with_error, primitive.bind, errors)
                patches.enter_context(mock.patch.object(primitive, "bind", bind))
            return function(*arguments)

    return call_with_errors


def compute_exact_source(warp, shape, parameter):
    """Returns the source points and their derivatives in `parameter`, as complex numbers."""
    rows, columns = geometric.make_center_offsets(shape)
    offsets = rows.astype(float) + 1j * columns.astype(float)
    if isinstance(warp, Scaling):
        return offsets / parameter, -offsets / parameter**2
    points = offsets * np.exp(-1j * np.radians(parameter))
    return points, -1j * np.radians(1) * points


@with_each_sign
@pytest.mark.parametrize("warp", WARPS, ids=repr)
def test_error_bound_covers_rendering_with_injected_errors(warp, sign, rng):
    shape = (224, 224, 1)
    image = np.float32(np.indices(shape).sum(0) % 2)
    render_with_errors = inject_errors(functools.partial(render_float32, warp), sign)
    pieces = warp.list_pieces(shape)
    for piece in pieces[-1:] * 4 + pieces[len(pieces) // 2 :][:1]:
        parameter = rng.uniform(piece.low, piece.high)
        actual = render_with_errors(image, np.float32([parameter, piece.mask_factor, 0]))
        error = np.linalg.norm(actual - render_float64(warp, image, parameter))
        assert error <= bound_rendering_error(warp, image)


@with_each_sign
@pytest.mark.parametrize("warp", WARPS, ids=repr)
def test_source_points_and_velocities_stay_within_margins_with_injected_errors(warp, sign, rng):
    """Both path bounds rely on `bound_source_error`, and on velocities accurate to 1e-5."""
    shape = (28, 40, 1)
    source = functools.partial(warp.source_function, shape)
    differentiate = inject_errors(lambda t: jax.jvp(source, [t], [jnp.ones_like(t)]), sign)
    for parameter in np.float32([warp.identity, *rng.uniform(warp.low, warp.high, 50)]):
        points, velocities = (
            np.float64(rows) + 1j * np.float64(columns)
            for rows, columns in differentiate(parameter)
        )
        expected_points, expected_velocities = compute_exact_source(warp, shape, float(parameter))
        mask_factor = parameter if isinstance(warp, Scaling) else 1
        is_visible = geometric.compute_scaling_thresholds(shape) <= mask_factor
        errors = (points - expected_points)[is_visible]
        assert abs(errors.view(float)).max() <= bound_source_error(warp, shape)
        np.testing.assert_allclose(velocities, expected_velocities, rtol=2e-6)


def test_scaling_by_one_returns_image_unchanged(rng):
    image = rng.random((9, 14, 3), np.float32)
    np.testing.assert_array_equal(jax.jit(geometric.scale)(image, 1.0), image)


@with_each_sign
@pytest.mark.parametrize(
    "smoothing", [Smoothing(blur=2), Smoothing(contrast=Laplace(0.2), brightness=0.1)], ids=repr
)
def test_smoothing_changes_in_last_bits_with_injected_errors(smoothing, sign, key, rng):
    images = rng.random((32, 9, 14, 1), np.float32)
    actual = inject_errors(smoothing, sign)(key, images)
    np.testing.assert_allclose(actual, jax.jit(smoothing)(key, images), rtol=1e-6, atol=1e-6)


@with_each_sign
@pytest.mark.parametrize(
    ("distribution", "reference"),
    [(Exponential(1), jax.random.exponential), (Laplace(1), jax.random.laplace)],
    ids=["exponential", "laplace"],
)
def test_samples_match_jax_random_with_injected_errors(distribution, reference, sign, key):
    actual = inject_errors(lambda key: distribution.sample(key, (10_000,)), sign)(key)
    np.testing.assert_allclose(actual, reference(key, (10_000,)), rtol=32 * EPSILON)


@pytest.mark.parametrize("wrap", [False, True])
def test_spectral_blur_matches_fft_without_using_it_on_tpu_profile(wrap, rng):
    image = rng.random((9, 224, 1), np.float32)
    blur = jax.jit(functools.partial(spectral_blur, wrap=wrap))
    expected = blur(image, 0.7)
    with use_profile("tpu"):
        program = blur.lower(image, 0.7).as_text()
        np.testing.assert_allclose(blur(image, 0.7), expected, atol=2e-6)
    assert "stablehlo.fft" not in program
    assert program.count("stablehlo.dot_general") == program.count("[HIGHEST, HIGHEST]") > 0
