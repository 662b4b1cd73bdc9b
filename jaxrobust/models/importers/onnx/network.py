"""Wraps a graph with one input of images as a network for any batch size."""

import dataclasses
import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.errors import InputError, format_truncated_list
from jaxrobust.models.importers.base import Normalisation, require_image_shape
from jaxrobust.models.importers.onnx.graph import Graph
from jaxrobust.models.importers.onnx.interpreter import ChannelsLast, evaluate_graph
from jaxrobust.models.importers.onnx.reader import Weights
from jaxrobust.models.model import Architecture, Model
from jaxrobust.models.networks import NetworkSpec

NETWORK_NAME = "onnx"
_RESHAPING_OPERATORS = ("Flatten", "Identity", "Reshape", "Squeeze")
_PRODUCT_OPERATORS = ("Conv", "Gemm", "MatMul")


class InputLayout(NamedTuple):
    """The input that a graph is run on.

    Attributes:
        batch_size: The number of images in one run.
        image_shape: The (H, W, C) of an image.
        is_channels_first: Whether the graph takes NCHW, and not NHWC.
    """

    batch_size: int
    image_shape: tuple[int, ...]
    is_channels_first: bool


@dataclasses.dataclass(frozen=True)
class _NetworkDefinition:
    """A `NetworkSpec.constructor` that compares by value, so equal graphs compile once.

    Attributes:
        graph: It has one input and one output, the logits.
        layout: The graph's input.
        layers: For "backbone" and "head", the name and the stored shape of each weight.
        kernel_names: The convolution kernels, which are stored as (*spatial, I, O).
    """

    graph: Graph
    layout: InputLayout
    layers: tuple[tuple[str, tuple[tuple[str, tuple[int, ...]], ...]], ...]
    kernel_names: frozenset[str]

    def __call__(self, class_count: int) -> nn.Module:
        return OnnxNetwork(self)

    def compute_output(self, params: dict[str, Any], images: jax.Array) -> jax.Array:
        """Returns the graph's output for NHWC `images`, of which there are `layout.batch_size`."""
        inputs: dict[str, Any] = {
            name: jnp.moveaxis(weight, (-1, -2), (0, 1)) if name in self.kernel_names else weight
            for layer in params.values()
            for name, weight in layer.items()
        }
        inputs[self.graph.inputs[0]] = (
            ChannelsLast(images) if self.layout.is_channels_first else images
        )
        return evaluate_graph(self.graph, inputs)[0]


class OnnxNetwork(nn.Module):
    """Runs a graph at its own batch size, under `vmap`, because it may hold that size anywhere."""

    definition: _NetworkDefinition

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool) -> jax.Array:
        batch_size, image_shape, _ = self.definition.layout
        require_image_shape(x.shape[1:], image_shape)
        params = {
            name: self.param(name, _make_zeros, shapes) for name, shapes in self.definition.layers
        }
        image_count = len(x)
        x = jnp.pad(x, [(0, -image_count % batch_size), (0, 0), (0, 0), (0, 0)])
        batches = x.reshape(len(x) // batch_size, batch_size, *image_shape)
        outputs = jax.vmap(self.definition.compute_output, (None, 0))(params, batches)
        return outputs.reshape(len(x), math.prod(outputs.shape[1:]) // batch_size)[:image_count]


def _make_zeros(_key: jax.Array, shapes: Any) -> dict[str, jax.Array]:
    return {name: jnp.zeros(shape) for name, shape in shapes}


def remove_final_softmax(graph: Graph) -> Graph:
    """Returns `graph` with logits as its output. If they already are, it is the same object."""
    nodes = list(graph.nodes)
    name = graph.outputs[0]
    for index, node in reversed(list(enumerate(nodes))):
        if name not in node.outputs:
            continue
        if node.operator == "Softmax":
            nodes[index] = node._replace(operator="Identity", attributes={})
            return dataclasses.replace(graph, nodes=tuple(nodes))
        if node.operator not in _RESHAPING_OPERATORS:
            break
        name = node.inputs[0]
    return graph


def make_model(
    graph: Graph, weights: Weights, layout: InputLayout, normalisation: Normalisation
) -> Model:
    """Returns the classifier that normalises its images and runs `graph`, which returns logits.

    Raises:
        InputError: If `graph` cannot run on `layout`, or does not return a row for each image.
    """
    if invalid_names := [name for name, weight in weights.items() if np.isnan(weight).any()]:
        raise InputError(f"Its weights contain NaN: {format_truncated_list(invalid_names)}.")
    kernel_names = {node.inputs[1] for node in graph.nodes if node.operator == "Conv"}
    head_names = _find_head_names(graph)
    params: dict[str, Weights] = {"backbone": {}, "head": {}}
    for name, weight in weights.items():
        stored = np.moveaxis(weight, (0, 1), (-1, -2)) if name in kernel_names else weight
        layer = params["head" if name in head_names else "backbone"]
        layer[name] = np.ascontiguousarray(stored, np.float32)
    layers = tuple(
        (layer_name, tuple((name, weight.shape) for name, weight in layer.items()))
        for layer_name, layer in params.items()
    )
    definition = _NetworkDefinition(graph, layout, layers, frozenset(kernel_names))
    images = jax.ShapeDtypeStruct((layout.batch_size, *layout.image_shape), np.float32)
    output = jax.eval_shape(definition.compute_output, params, images)
    spec = NetworkSpec(
        definition,
        head_name="head",
        accepts_any_size=False,
        fingerprint_salt=repr((graph.digest, tuple(layout), layers)).encode(),
    )
    class_count = _count_classes(output, layout.batch_size)
    architecture = Architecture(
        NETWORK_NAME, class_count, layout.image_shape, *normalisation, spec=spec
    )
    return Model(architecture, {"params": params})


def _find_head_names(graph: Graph) -> set[str]:
    """Returns the inputs of the last product and of all later nodes, which stay in float32."""
    names: set[str] = set()
    for node in reversed(graph.nodes):
        names.update(node.inputs)
        if node.operator in _PRODUCT_OPERATORS:
            break
    return names


def _count_classes(output: jax.ShapeDtypeStruct, batch_size: int) -> int:
    """Returns the number of classes. Axes of length 1 in `output` are ignored."""
    lengths = [length for length in output.shape if length != 1]
    expected_rows = [] if batch_size == 1 else [batch_size]
    if (
        not lengths
        or lengths[:-1] != expected_rows
        or not jnp.issubdtype(output.dtype, jnp.floating)
    ):
        raise InputError(
            f"For {batch_size} image(s), its output is {output.dtype} with shape {output.shape}. A "
            "classifier must return floats of shape (images, classes), with at least two classes."
        )
    return lengths[-1]
