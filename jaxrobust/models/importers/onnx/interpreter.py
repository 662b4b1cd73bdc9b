"""Evaluates a `Graph` on JAX arrays.

A value that depends only on constants and shapes is a NumPy array, so shape arithmetic runs while
the graph is traced. The output of a convolution stays channels-last, the layout of the fast
kernels, until an operator needs ONNX's order of axes.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.errors import InputError
from jaxrobust.models.importers.onnx.graph import Graph, Node
from jaxrobust.models.importers.onnx.operators import OPERATORS
from jaxrobust.models.importers.onnx.operators.base import (
    Array,
    Layout,
    UnsupportedGraphError,
    get_namespace,
    is_floating,
)


class ChannelsLast(NamedTuple):
    """A value whose ONNX shape is (N, C, *spatial), stored with shape (N, *spatial, C)."""

    array: Array


def evaluate_graph(graph: Graph, inputs: Mapping[str, Array | ChannelsLast]) -> list[Array]:
    """Returns the values of `graph.outputs`, given the inputs and the weights by name.

    Raises:
        UnsupportedGraphError: If a node has an attribute, or a value of one, that is not supported.
        InputError: If the shapes of a node's inputs are incompatible.
    """
    values: dict[str, Any] = {"": None, **graph.constants, **inputs}
    for node in graph.nodes:
        description = f"The {node.operator} node that computes {node.outputs[0]!r}"
        try:
            outputs = _evaluate_node(node, [values[name] for name in node.inputs], graph.opset)
        except UnsupportedGraphError as error:
            raise UnsupportedGraphError(f"{description} cannot be imported: {error}.") from error
        except (ValueError, TypeError, LookupError, ArithmeticError, MemoryError) as error:
            raise InputError(f"{description} failed: {error}") from error
        values.update(item for item in zip(node.outputs, outputs, strict=False) if item[0])
    return [_to_onnx_layout(values[name]) for name in graph.outputs]


def _evaluate_node(node: Node, inputs: list[Any], opset: int) -> tuple[Any, ...]:
    operator = OPERATORS[node.operator]
    parameters = _get_parameters(operator.function)
    if unknown := sorted(node.attributes.keys() - parameters):
        raise UnsupportedGraphError(f"the attribute {unknown[0]} is not supported")
    context = {"opset": opset, "output_count": len(node.outputs)}
    context = {name: value for name, value in context.items() if name in parameters}
    inputs, is_channels_last = _arrange_inputs(inputs, operator.layout)
    for index in operator.static_inputs:
        if index < len(inputs) and isinstance(inputs[index], jax.Array):
            raise UnsupportedGraphError(
                f"input {index} determines a shape, so it must not depend on the images"
            )
    inputs = _cast_constants(inputs, operator.static_inputs)
    result = operator.function(*inputs, **{**node.attributes, **context})
    outputs = result if isinstance(result, tuple) else (result,)
    if any(node.outputs[len(outputs) :]):
        raise UnsupportedGraphError(f"output {len(outputs)} is not supported")
    outputs = tuple(np.asarray(x) if isinstance(x, np.generic) else x for x in outputs)
    return tuple(map(ChannelsLast, outputs)) if is_channels_last else outputs


@functools.cache
def _get_parameters(function: Callable) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _arrange_inputs(inputs: list[Any], layout: Layout) -> tuple[list[Any], bool]:
    """Returns the arrays for an operator with `layout`, and whether its output is channels-last."""
    if layout is Layout.CHANNELS_LAST:
        return [_to_channels_last(inputs[0]), *map(_to_onnx_layout, inputs[1:])], True
    ranks = {x.array.ndim for x in inputs if isinstance(x, ChannelsLast)}
    if layout is Layout.ANY and len(ranks) == 1:
        (rank,) = ranks
        if all(getattr(x, "ndim", 0) <= rank for x in inputs):
            return [_to_channels_last(x, rank) for x in inputs], True
    return list(map(_to_onnx_layout, inputs)), False


def _to_channels_last(value: Any, rank: int = 0) -> Array:
    """Returns `value` with axis 1 last, after adding leading axes to reach `rank`."""
    if isinstance(value, ChannelsLast):
        return value.array
    if value is None or value.ndim == 0:
        return value
    array = value.reshape((1,) * (rank - value.ndim) + value.shape)
    return get_namespace(array).moveaxis(array, 1, -1)


def _to_onnx_layout(value: Any) -> Array:
    if isinstance(value, ChannelsLast):
        return get_namespace(value.array).moveaxis(value.array, -1, 1)
    return value


def _cast_constants(inputs: list[Any], static_indices: tuple[int, ...]) -> list[Any]:
    """Returns `inputs` with float constants in the dtype of the rest, so bfloat16 is preserved."""
    dtypes = [x.dtype for x in inputs if isinstance(x, jax.Array) and is_floating(x)]
    if not dtypes or jnp.result_type(*dtypes) != jnp.bfloat16:
        return inputs
    return [
        x.astype(jnp.bfloat16)
        if isinstance(x, np.ndarray) and is_floating(x) and index not in static_indices
        else x
        for index, x in enumerate(inputs)
    ]
