"""Reads an ONNX file into a `Graph` and its weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxrobust.errors import InputError, format_truncated_list
from jaxrobust.models.importers.onnx.graph import Graph, Node
from jaxrobust.models.importers.onnx.operators import OPERATORS
from jaxrobust.models.importers.onnx.operators.base import UnsupportedGraphError, is_floating
from jaxrobust.models.importers.onnx.operators.elementwise import DTYPES

Weights = dict[str, np.ndarray]

# Earlier versions broadcast differently, and later ones may change the meaning of an operator.
SUPPORTED_OPSETS = range(7, 30)
_DEFAULT_DOMAINS = ("", "ai.onnx")
_SHAPE_OPERATORS = ("Shape", "Size")  # Their outputs are static whatever their input is.
_CONSTANT_DTYPES = {
    "value": None,
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def read_onnx_file(path: Path) -> Any:
    """Returns the `onnx.ModelProto` at `path`, with its external data.

    Raises:
        InputError: If the file is corrupt, or names a data file outside its own directory.
    """
    import onnx
    from google.protobuf.message import DecodeError

    try:
        # `onnx` rejects a data file with an absolute path, a path that leaves the directory, or
        # a link.
        return onnx.load(path, format="protobuf")
    except (DecodeError, onnx.checker.ValidationError, OSError, ValueError) as error:
        raise InputError(f"It is not a valid ONNX file: {error}") from error


def parse_model(model: Any) -> tuple[Graph, Weights]:
    """Returns the graph of an `onnx.ModelProto`, without unused nodes, and its weights by name.

    Raises:
        UnsupportedGraphError: If it needs an operator, an opset or a dtype that is not supported.
        InputError: If it is invalid.
    """
    import onnx.inliner

    if not model.graph.output:
        raise InputError("It is not a valid ONNX file: it has no outputs.")
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    opset = next((x.version for x in model.opset_import if x.domain in _DEFAULT_DOMAINS), None)
    outputs = tuple(value.name for value in model.graph.output)
    protos = _remove_unused_nodes(model.graph.node, outputs)
    if unknown := set(map(_get_operator_name, protos)) - {"Constant", *OPERATORS}:
        raise UnsupportedGraphError(
            f"It uses unsupported ONNX operators: {format_truncated_list(sorted(unknown), 20)}."
        )
    if opset is None or opset not in SUPPORTED_OPSETS:
        raise UnsupportedGraphError(
            f"It uses ONNX opset {opset}, but only {SUPPORTED_OPSETS[0]} to "
            f"{SUPPORTED_OPSETS[-1]} are supported."
        )
    nodes = list(map(_parse_node, protos))
    used_names = {*outputs, *(name for node in nodes for name in node.inputs)}
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    tensors = {name: _parse_tensor(stored[name]) for name in sorted(used_names & stored.keys())}
    tensors |= {x.outputs[0]: _parse_constant(x) for x in nodes if x.operator == "Constant"}
    nodes = [node for node in nodes if node.operator != "Constant"]
    static_names = _find_static_names(nodes)
    weights = {
        name: tensor
        for name, tensor in tensors.items()
        if is_floating(tensor) and tensor.size > 1 and name not in static_names
    }
    constants = {name: tensor for name, tensor in tensors.items() if name not in weights}
    inputs = tuple(value.name for value in model.graph.input if value.name not in stored)
    return Graph(tuple(nodes), inputs, outputs, constants, opset), weights


def _get_operator_name(node: Any) -> str:
    return node.op_type if node.domain in _DEFAULT_DOMAINS else f"{node.domain}.{node.op_type}"


def _remove_unused_nodes(nodes: Sequence[Any], outputs: Sequence[str]) -> list[Any]:
    used_names = set(outputs)
    used_nodes = []
    for node in reversed(nodes):
        if used_names.intersection(node.output):
            used_nodes.append(node)
            used_names.update(filter(None, node.input))
    return used_nodes[::-1]


def _find_static_names(nodes: Sequence[Node]) -> set[str]:
    """Returns the names of the values that a shape is computed from."""
    names: set[str] = set()
    for node in reversed(nodes):
        if names.intersection(node.outputs) and node.operator not in _SHAPE_OPERATORS:
            names.update(node.inputs)
        indices = OPERATORS[node.operator].static_inputs
        names.update(name for index, name in enumerate(node.inputs) if index in indices)
    return names


def _parse_node(node: Any) -> Node:
    attributes = {attribute.name: _parse_attribute(attribute) for attribute in node.attribute}
    return Node(node.op_type, tuple(node.input), tuple(node.output), attributes)


def _parse_attribute(attribute: Any) -> Any:
    import onnx

    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _parse_tensor(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _parse_constant(node: Node) -> np.ndarray:
    for name, dtype in _CONSTANT_DTYPES.items():
        if name in node.attributes:
            return np.asarray(node.attributes[name], dtype)
    raise UnsupportedGraphError(f"A Constant node with {list(node.attributes)} is not supported.")


def _parse_tensor(tensor: Any) -> np.ndarray:
    import onnx

    if tensor.data_type not in DTYPES:
        raise UnsupportedGraphError(
            f"The tensor {tensor.name!r} has the unsupported ONNX data type {tensor.data_type}."
        )
    try:
        return onnx.numpy_helper.to_array(tensor)
    except ValueError as error:
        raise InputError(f"The tensor {tensor.name!r} is corrupt: {error}") from error
