"""ONNX's own node tests, for every operator in the table."""

import functools
import importlib
import pkgutil
import re
import warnings

import jax
import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases

from jaxrobust.models.importers.onnx.interpreter import evaluate_graph
from jaxrobust.models.importers.onnx.operators import OPERATORS
from jaxrobust.models.importers.onnx.operators.base import UnsupportedGraphError
from jaxrobust.models.importers.onnx.operators.elementwise import DTYPES
from jaxrobust.models.importers.onnx.reader import SUPPORTED_OPSETS, parse_model

# These features are not implemented, and must be rejected.
REJECTED_CASES = re.compile(
    "training_mode|training_dropout|maxpool_with_argmax|tf_crop_and_resize|"
    "dilations_large_count_include_pad_is_1_ceil_mode_is_True"
)
# ONNX has no node test of its own for these.
UNTESTED_OPERATORS = {"SequenceAt"}
TESTED_OPERATORS = sorted({"Constant", *OPERATORS} - UNTESTED_OPERATORS)


@functools.cache
def collect_cases():
    """Returns the cases that consist of one node and have supported dtypes, by operator."""
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.iter_modules(node_cases.__path__):
            name = module.name.replace("_", "").removesuffix("op")
            if name in map(str.lower, TESTED_OPERATORS):  # The import generates its cases.
                importlib.import_module(f"{node_cases.__name__}.{module.name}")
    cases = {}
    for case in node_cases._NodeTestCases:
        graph = case.model.graph
        types = [value.type for value in (*graph.input, *graph.output)]
        types = [x.sequence_type.elem_type if x.HasField("sequence_type") else x for x in types]
        if len(graph.node) == 1 and all(x.tensor_type.elem_type in DTYPES for x in types):
            cases.setdefault(graph.node[0].op_type, []).append(case)
    return cases


def to_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return list(map(to_array, value)) if isinstance(value, list) else np.asarray(value)


def parse_case(case):
    """Returns the graph, and its weights and inputs by name."""
    for opset in case.model.opset_import:  # Each case has the first opset with its operator.
        opset.version = max(opset.version, SUPPORTED_OPSETS[0])
    graph, weights = parse_model(case.model)
    inputs = dict(zip(graph.inputs, map(to_array, case.data_sets[0][0]), strict=True))
    return graph, weights | inputs


def evaluate_with_constants(graph, inputs):
    """Returns the outputs if NumPy computes them while the graph is traced, or else None."""
    outputs = []
    with np.errstate(all="ignore"):
        jax.eval_shape(lambda: outputs.extend(evaluate_graph(graph, inputs)))
    return outputs if all(isinstance(x, np.ndarray) for x in jax.tree.leaves(outputs)) else None


def evaluate_with_tracers(graph, inputs):
    static_names = {
        name
        for node in graph.nodes
        for index, name in enumerate(node.inputs)
        if index in OPERATORS[node.operator].static_inputs
    }
    traced = {name: value for name, value in inputs.items() if name not in static_names}
    return jax.jit(lambda arguments: evaluate_graph(graph, inputs | arguments))(traced)


def assert_expected_outputs(case, outputs):
    expected_outputs = jax.tree.leaves(to_array(list(case.data_sets[0][1])))
    for output, expected in zip(jax.tree.leaves(outputs), expected_outputs, strict=True):
        assert (output.shape, output.dtype) == (expected.shape, expected.dtype), case.name
        rtol = max(case.rtol, 2**-6) if expected.dtype == jax.numpy.bfloat16 else case.rtol
        np.testing.assert_allclose(
            np.asarray(output, float), expected.astype(float), rtol, case.atol, err_msg=case.name
        )


@pytest.mark.parametrize("operator", TESTED_OPERATORS)
def test_operator_passes_node_tests(operator):
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        for case in collect_cases()[operator]:
            graph, inputs = parse_case(case)
            if REJECTED_CASES.search(case.name):
                with pytest.raises(UnsupportedGraphError, match=operator):
                    evaluate_with_tracers(graph, inputs)
                continue
            assert_expected_outputs(case, evaluate_with_tracers(graph, inputs))
            if static_outputs := evaluate_with_constants(graph, inputs):
                assert_expected_outputs(case, static_outputs)
