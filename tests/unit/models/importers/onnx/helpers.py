"""A small ONNX classifier that `onnx.helper` builds, and the same network in SciPy."""

import numpy as np
import onnx
import scipy.signal
from onnx.helper import make_node

IMAGE_SHAPE = (6, 5, 3)
NO_NORMALISATION = {"mean": 0, "std": 1}

_GENERATOR = np.random.default_rng(0)
WEIGHTS = {
    "kernel": _GENERATOR.normal(size=(4, 3, 3, 3)).astype(np.float32) / 4,
    "offset": _GENERATOR.normal(size=(4, 1, 1)).astype(np.float32),
    "matrix": _GENERATOR.normal(size=(7, 4 * 6 * 5)).astype(np.float32) / 4,
    "bias": _GENERATOR.normal(size=7).astype(np.float32),
}


def write_graph(path, nodes, input_shape, tensors, opset=17, outputs=("y",), **save_options):
    """Saves a graph from "x" to `outputs`, and returns `path`."""
    graph = onnx.helper.make_graph(
        nodes,
        "classifier",
        [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, input_shape)],
        [onnx.helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, None) for x in outputs],
        [onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in tensors.items()],
    )
    opsets = [onnx.helper.make_opsetid("", opset)]
    onnx.save(
        onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), path, **save_options
    )
    return path


def write_classifier(
    path, batch_size=1, *, nhwc=False, activation="Tanh", last="Identity", size=(6, 5), **options
):
    """Saves the classifier. An integer `batch_size` is also a constant of its Reshape."""
    nodes = [
        make_node("Transpose", ["x"], ["nchw"], perm=[0, 3, 1, 2] if nhwc else [0, 1, 2, 3]),
        make_node("Conv", ["nchw", "kernel"], ["features"], pads=[1, 1, 1, 1]),
        make_node("Add", ["features", "offset"], ["shifted"]),
        make_node(activation, ["shifted"], ["activated"]),
        make_node("Shape", ["x"], ["dynamic_rows"], end=1),
        make_node("Concat", ["dynamic_rows", "remainder"], ["dynamic_shape"], axis=0),
        make_node("Reshape", ["activated", "flat_shape"], ["flat"]),
        make_node("Gemm", ["flat", "matrix", "bias"], ["logits"], transB=1),
        make_node(last, ["logits"], ["y"]),
    ]
    tensors = WEIGHTS | {"remainder": [-1]}
    if isinstance(batch_size, int):
        tensors["flat_shape"] = [batch_size, -1]
    else:
        nodes[6].input[1] = "dynamic_shape"
    shape = [batch_size, *size, 3] if nhwc else [batch_size, 3, *size]
    return write_graph(path, nodes, shape, tensors, **options)


def compute_expected_logits(images):
    padded = np.pad(images.astype(float), [(0, 0), (1, 1), (1, 1), (0, 0)])
    kernels = WEIGHTS["kernel"].transpose(0, 2, 3, 1)[:, None]
    channels = [scipy.signal.correlate(padded, kernel, "valid")[..., 0] for kernel in kernels]
    activated = np.tanh(np.stack(channels, 1) + WEIGHTS["offset"])
    return activated.reshape(len(images), -1) @ WEIGHTS["matrix"].T + WEIGHTS["bias"]
