"""Checks that a classifier maps each image to logits independently, as every guarantee assumes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.errors import InputError
from jaxrobust.runtime.backend import get_profile
from jaxrobust.runtime.jaxprs import iterate_equations
from jaxrobust.runtime.tracing import TRAINING_MODE_HINT

_PRODUCT_PRIMITIVES = ("dot_general", "conv_general_dilated")
_HIGHEST_PRECISION = (jax.lax.Precision.HIGHEST,) * 2
# Relative to the largest logit, by the narrowest number format in the network.
_LOGIT_TOLERANCES = {"float32": 0.003, "tensorfloat32": 0.01, "bfloat16": 0.03}
# A logit of this magnitude only masks a class, so it does not set the scale of the tolerance.
_MASK_LOGIT_MAGNITUDE = 1e4


def require_logits(output: object, image_count: int) -> None:
    """Raises InputError unless `output` has shape (image_count, classes), with classes ≥ 2."""
    shape: tuple[int, ...] = getattr(output, "shape", ())
    if len(shape) != 2 or shape[0] != image_count or shape[1] < 2:
        raise InputError(
            f"For {image_count} images, model must return logits of shape ({image_count}, classes) "
            f"with at least two classes, but it returned {shape or type(output).__name__}."
        )


def choose_logit_tolerance(jaxpr: Any) -> float:
    """Returns the relative error that the order of rounding can cause in a network's logits.

    That depends on the narrowest number format in `jaxpr`, whatever the dtype of the logits.
    """
    formats = {"float32"}
    for equation in iterate_equations(jaxpr):
        dtypes = [output.aval.dtype for output in equation.outvars if hasattr(output.aval, "dtype")]
        if any(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize <= 2 for dtype in dtypes):
            formats.add("bfloat16")
        is_product = equation.primitive.name in _PRODUCT_PRIMITIVES
        if is_product and equation.params["precision"] != _HIGHEST_PRECISION:
            formats.add(get_profile().default_product_format)
    return max(_LOGIT_TOLERANCES[name] for name in formats)


def require_same_logits(first: np.ndarray, second: np.ndarray, tolerance: float) -> None:
    """Raises InputError unless one sample has the same logits in two different batches.

    Args:
        first: The logits in one batch, with shape (classes,).
        second: The logits in the other batch.
        tolerance: A result of `choose_logit_tolerance`.
    """
    first = first.astype(float)
    second = second.astype(float)
    scale = abs(first[abs(first) < _MASK_LOGIT_MAGNITUDE]).max(initial=0)
    if not np.allclose(first, second, rtol=tolerance, atol=tolerance * scale, equal_nan=True):
        raise InputError(
            "The model's logits for one image depend on the rest of the batch or on the call. "
            + TRAINING_MODE_HINT
        )
