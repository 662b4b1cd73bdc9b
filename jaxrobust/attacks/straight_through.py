"""A jaxpr pass that gives every rounding in a function the derivative of the identity."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxrobust.ops.gradients import straight_through
from jaxrobust.runtime.jaxprs import make_call_equation, transform_equations

_ROUNDING_PRIMITIVES = (jax.lax.round_p, jax.lax.floor_p, jax.lax.ceil_p)


def with_straight_through[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Returns a function with the values of `function`, and straight-through gradients.

    They replace the zero derivative of `round`, `floor`, `ceil`, and of a cast to an integer type
    that is directly followed by a cast to a float type.
    """
    return transform_equations(function, _rewrite_equations)


def _rewrite_equations(equations: list[core.JaxprEqn]) -> list[core.JaxprEqn]:
    float_sources: dict[int, Any] = {}  # By the id of an integer variable that is cast from one.
    rewritten = []
    for equation in equations:
        if equation.primitive in _ROUNDING_PRIMITIVES:
            equation = _substitute_derivative(equation, equation.invars[0])
        elif _is_cast(equation, jnp.floating, jnp.integer):
            float_sources[id(equation.outvars[0])] = equation.invars[0]
        elif _is_cast(equation, jnp.integer, jnp.floating):
            source = float_sources.get(id(equation.invars[0]))
            equation = equation if source is None else _substitute_derivative(equation, source)
        rewritten.append(equation)
    return rewritten


def _is_cast(equation: Any, input_kind: type, output_kind: type) -> bool:
    return (
        equation.primitive is jax.lax.convert_element_type_p
        and jnp.issubdtype(equation.invars[0].aval.dtype, input_kind)
        and jnp.issubdtype(equation.outvars[0].aval.dtype, output_kind)
    )


def _substitute_derivative(equation: core.JaxprEqn, source: Any) -> core.JaxprEqn:
    """Returns the unary `equation` with the derivative of the variable `source`."""

    def compute_output(operand: jax.Array, source_value: jax.Array) -> jax.Array:
        output = equation.primitive.bind(operand, **equation.params)
        return straight_through(output, source_value.astype(output.dtype))

    return make_call_equation(equation, compute_output, [equation.invars[0], source])
