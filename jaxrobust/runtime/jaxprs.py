"""Walks and rewrites nested jaxprs."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core

type EquationRewriter = Callable[[list[Any]], list[Any]]  # Keeps the number of equations.


def open_jaxpr(jaxpr: Any) -> Any:
    """Returns the jaxpr without its constants. Only some JAX releases keep the two apart."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def list_inner_jaxprs(equation: Any) -> list[Any]:
    """Returns the bodies and branches among the parameters of `equation`."""
    groups = (x if isinstance(x, tuple) else (x,) for x in equation.params.values())
    return [open_jaxpr(x) for group in groups for x in group if hasattr(x, "eqns")]


def iterate_equations(jaxpr: Any) -> Iterator[Any]:
    """Yields the equations of `jaxpr` and of its inner jaxprs, once for each call site."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in list_inner_jaxprs(equation):
            yield from iterate_equations(inner)


def transform_equations[**Arguments, Result](
    function: Callable[Arguments, Result], rewrite: EquationRewriter
) -> Callable[Arguments, Result]:
    """Returns `function` with `rewrite` applied to its jaxpr, and to every inner jaxpr."""

    @functools.wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        jaxpr, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
        outputs = core.jaxpr_as_fun(_rewrite_value(jaxpr, rewrite))()
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return wrapped


def make_call_equation(equation: Any, function: Callable, inputs: list[Any]) -> Any:
    """Returns an equation that assigns `function` of the variables `inputs` to the same outputs."""
    (call,) = jax.make_jaxpr(jax.jit(function))(*(x.aval for x in inputs)).eqns
    return equation.replace(primitive=call.primitive, params=call.params, invars=inputs)


def _rewrite_value(value: Any, rewrite: EquationRewriter) -> Any:
    """Rewrites the jaxprs in `value`. One that needs no change is returned as the same object."""
    if type(value) is tuple:
        items = tuple(_rewrite_value(item, rewrite) for item in value)
        return items if _has_changed(items, value) else value
    if not hasattr(value, "eqns"):
        return value
    if (inner := open_jaxpr(value)) is not value:
        rewritten = _rewrite_value(inner, rewrite)
        return value if rewritten is inner else value.replace(jaxpr=rewritten)
    equations = rewrite([_rewrite_parameters(equation, rewrite) for equation in value.eqns])
    return value.replace(eqns=equations) if _has_changed(equations, value.eqns) else value


def _rewrite_parameters(equation: Any, rewrite: EquationRewriter) -> Any:
    rewritten = {name: _rewrite_value(value, rewrite) for name, value in equation.params.items()}
    if _has_changed(rewritten.values(), equation.params.values()):
        return equation.replace(params=rewritten)
    return equation


def _has_changed(new_items: Any, old_items: Any) -> bool:
    return any(new is not old for new, old in zip(new_items, old_items, strict=True))
