"""Finds the operations in a user-defined `Path` whose error exceeds ordinary float32 rounding."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrobust.runtime.backend import get_compiler_profile, get_profile
from jaxrobust.runtime.jaxprs import iterate_equations, list_inner_jaxprs

# Primitives that are exact, or within 9 ULPs on every TPU according to
# https://docs.jax.dev/en/latest/accuracy.html. Any other primitive counts as inaccurate there.
_ACCURATE_PRIMITIVES = frozenset(
    """
    abs acos add add_any argmax argmin asin atan atan2 broadcast_in_dim cbrt ceil clamp concatenate
    convert_element_type copy cos cummax cummin cumprod cumsum device_put dynamic_slice
    dynamic_update_slice eq erf floor gather ge gt iota is_finite le le_to lt lt_to max min mul ne
    neg optimization_barrier pad pure_callback reduce_max reduce_min reduce_prod reduce_sum
    reduce_window_max reduce_window_min reduce_window_sum reshape rev round rsqrt scatter
    scatter-add select_n sign sin slice sort split sqrt square squeeze stack stop_gradient sub tan
    tile top_k transpose unstack
    """.split()  # noqa: SIM905
)
_HIGHEST_PRECISIONS = ((lax.Precision.HIGHEST,) * 2, lax.DotAlgorithmPreset.F32_F32_F32)


@jax.default_matmul_precision("highest")  # As in `render_sample`.
def list_inaccurate_operations(function: Callable, *arguments: jax.ShapeDtypeStruct) -> list[str]:
    """Returns the operations of `function(*arguments)` that are inaccurate on the device in use."""
    equations = iterate_equations(jax.make_jaxpr(lambda *x: function(*x))(*arguments))
    return sorted({name for equation in equations if (name := _describe_inaccuracy(equation))})


def _describe_inaccuracy(equation: Any) -> str | None:
    """Returns what makes the jaxpr `equation` inaccurate, or None if it is accurate."""
    name = equation.primitive.name
    parameters = equation.params
    dtypes = (getattr(x.aval, "dtype", bool) for x in (*equation.invars, *equation.outvars))
    float_dtypes = [jnp.dtype(dtype) for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
    if not float_dtypes or list_inner_jaxprs(equation):
        return None
    if (narrowest := min(float_dtypes, key=lambda dtype: dtype.itemsize)).itemsize < 4:
        return f"{narrowest.name} arithmetic"
    # A forced profile does not change the arithmetic of the real devices, so both count.
    profiles = get_profile(), get_compiler_profile(jax.default_backend())
    if name in ("dot_general", "conv_general_dilated"):
        is_accurate = parameters["precision"] in _HIGHEST_PRECISIONS or all(
            profile.default_product_format == "float32" for profile in profiles
        )
        return None if is_accurate else f"{name} below the highest precision"
    is_accurate = (
        all(profile.has_accurate_elementary_functions for profile in profiles)
        or name in _ACCURATE_PRIMITIVES
        or (name == "integer_pow" and parameters["y"] >= 0)
        or (name in ("exp", "expm1") and parameters["accuracy"] == lax.AccuracyMode.HIGHEST)
    )
    return None if is_accurate else name
