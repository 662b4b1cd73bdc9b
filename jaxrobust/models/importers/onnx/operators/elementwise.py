"""Arithmetic, logic, activations and casts."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.models.importers.onnx.operators.base import (
    Array,
    Layout,
    Operator,
    get_namespace,
    is_floating,
    require_supported,
)

# By the value of `onnx.TensorProto.DataType`.
DTYPES = {
    1: np.float32,
    2: np.uint8,
    3: np.int8,
    4: np.uint16,
    5: np.int16,
    6: np.int32,
    7: np.int64,
    9: np.bool_,
    10: np.float16,
    11: np.float64,
    12: np.uint32,
    13: np.uint64,
    16: jnp.bfloat16,
}

_UNARY_FUNCTION_NAMES = {
    "Abs": "abs",
    "Atan": "arctan",
    "Ceil": "ceil",
    "Cos": "cos",
    "Exp": "exp",
    "Floor": "floor",
    "IsNaN": "isnan",
    "Log": "log",
    "Neg": "negative",
    "Not": "logical_not",
    "Reciprocal": "reciprocal",
    "Round": "rint",
    "Sign": "sign",
    "Sin": "sin",
    "Sqrt": "sqrt",
    "Tanh": "tanh",
}
_BINARY_FUNCTION_NAMES = {
    "Add": "add",
    "And": "logical_and",
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Max": "maximum",
    "Min": "minimum",
    "Mul": "multiply",
    "Or": "logical_or",
    "Sub": "subtract",
    "Sum": "add",
    "Xor": "logical_xor",
}


def _make_unary_function(name: str) -> Callable[[Array], Array]:
    return lambda x: getattr(get_namespace(x), name)(x)


def _make_variadic_function(name: str) -> Callable[..., Array]:
    return lambda *inputs: functools.reduce(getattr(get_namespace(*inputs), name), inputs)


def _divide_values(a: Array, b: Array) -> Array:
    xp = get_namespace(a, b)
    if is_floating(a):
        return xp.divide(a, b)
    return xp.floor_divide(xp.subtract(a, xp.fmod(a, b)), b)  # Integers round towards zero.


def _compute_remainder(a: Array, b: Array, *, fmod: int = 0) -> Array:
    xp = get_namespace(a, b)
    return xp.fmod(a, b) if fmod else xp.mod(a, b)


def _raise_to_power(x: Array, exponent: Array) -> Array:
    is_static_scalar = isinstance(exponent, np.ndarray) and exponent.size == 1
    if is_static_scalar and exponent.ndim <= x.ndim and exponent.item() in (2, 3, 4):
        return x ** int(exponent.item())  # Multiplications are faster than `pow`.
    return get_namespace(x, exponent).power(x, exponent).astype(x.dtype)


def _clip_values(x: Array, min: Array = None, max: Array = None) -> Array:
    xp = get_namespace(x, min, max)
    # `where`, unlike `maximum`, does not halve the gradient at a bound, and neither does PyTorch.
    if min is not None:
        x = xp.where(x < min, min, x)
    if max is not None:
        x = xp.where(x > max, max, x)
    return x


def _convert_dtype(x: Array, dtype: Any) -> Array:
    return x.astype(jax.dtypes.canonicalize_dtype(dtype) if isinstance(x, jax.Array) else dtype)


# `saturate` and `round_mode` apply only to 8-bit floats, which are not in `DTYPES`.
def _cast_to_type(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    require_supported("to", to, DTYPES)
    return _convert_dtype(x, DTYPES[to])


def _cast_like(x: Array, target: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return _convert_dtype(x, target.dtype)


def _detect_infinity(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    xp = get_namespace(x)
    return xp.isinf(x) & xp.where(x > 0, bool(detect_positive), bool(detect_negative))


def _apply_dropout(
    x: Array, ratio: Array = None, training_mode: Array = False, *, seed: int = 0, output_count: int
) -> tuple[Array, ...]:
    require_supported("training_mode", bool(training_mode), (False,))
    return (x,) if output_count == 1 else (x, np.ones(x.shape, bool))


def _apply_gelu(x: Array, *, approximate: str = "none") -> Array:
    require_supported("approximate", approximate, ("none", "tanh"))
    return jax.nn.gelu(x, approximate=approximate == "tanh")


def _apply_selu(x: Array, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Array:
    return gamma * jax.nn.elu(x, alpha)


def _apply_leaky_relu(x: Array, alpha: Array) -> Array:
    return jnp.where(x > 0, x, alpha * x)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _make_unary_function(value) for name, value in _UNARY_FUNCTION_NAMES.items()},
    **{name: _make_variadic_function(value) for name, value in _BINARY_FUNCTION_NAMES.items()},
    "Cast": _cast_to_type,
    "Celu": lambda x, *, alpha=1.0: jax.nn.celu(x, alpha),
    "Clip": _clip_values,
    "Div": _divide_values,
    "Elu": lambda x, *, alpha=1.0: jax.nn.elu(x, alpha),
    "Erf": lambda x: jax.lax.erf(x),
    "Gelu": _apply_gelu,
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: _clip_values(alpha * x + beta, 0.0, 1.0),
    "HardSwish": lambda x: jax.nn.hard_swish(x),
    "Identity": lambda x: x,
    "IsInf": _detect_infinity,
    "LeakyRelu": lambda x, *, alpha=0.01: _apply_leaky_relu(x, alpha),
    "Mish": lambda x: jax.nn.mish(x),
    "Mod": _compute_remainder,
    "Pow": _raise_to_power,
    "PRelu": _apply_leaky_relu,
    "Relu": lambda x: jax.nn.relu(x),
    "Selu": _apply_selu,
    "Sigmoid": lambda x: jax.nn.sigmoid(x),
    "Softplus": lambda x: jax.nn.softplus(x),
    "Softsign": lambda x: jax.nn.soft_sign(x),
    "Swish": lambda x, *, alpha=1.0: x * jax.nn.sigmoid(alpha * x),
    "Where": lambda mask, x, y: get_namespace(mask, x, y).where(mask, x, y),
}

OPERATORS = {
    **{name: Operator(function, layout=Layout.ANY) for name, function in _FUNCTIONS.items()},
    "CastLike": Operator(_cast_like),
    "Dropout": Operator(_apply_dropout, (1, 2)),
}
