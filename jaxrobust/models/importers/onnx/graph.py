"""An ONNX graph as plain data, without its weights."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class Node(NamedTuple):
    """One application of an operator.

    Attributes:
        operator: A key of `OPERATORS`.
        inputs: The names of the input values, with "" for an omitted one.
        outputs: The names of the output values, in the same form.
        attributes: Numbers, strings, lists of them, and NumPy arrays, by their ONNX names.
    """

    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """A computation. Two graphs are equal if their digests are, so they share compiled programs.

    Attributes:
        nodes: In topological order.
        inputs: The names of the values that the caller supplies, other than weights.
        outputs: The names of the results.
        constants: The stored tensors that are not weights: integers, scalars and parts of shapes.
        opset: The version of ONNX's default operator set.
    """

    nodes: tuple[Node, ...] = dataclasses.field(repr=False)
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, np.ndarray] = dataclasses.field(repr=False)
    opset: int

    @functools.cached_property
    def digest(self) -> str:
        """A SHA-256 hash of all attributes."""
        parts = [self.opset, self.inputs, self.outputs, _describe_values(self.constants)]
        parts += [(*node[:3], _describe_values(node.attributes)) for node in self.nodes]
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


def _describe_values(values: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    """Returns a description whose `repr` is complete, which that of a large array is not."""
    return [
        (name, value.dtype.name, value.shape, hashlib.sha256(value.tobytes()).hexdigest())
        if isinstance(value, np.ndarray)
        else (name, value)
        for name, value in sorted(values.items())
    ]
