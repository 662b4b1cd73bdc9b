"""Registers dataclasses that validate their fields as pytrees."""

from collections.abc import Hashable, Iterable
from typing import Any, Protocol

import jax

# The names of the traced fields, and the (name, value) pairs of the static fields.
_Structure = tuple[tuple[str, ...], tuple[tuple[str, Hashable], ...]]


class _HasPartitionedFields(Protocol):
    def partition_fields(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the traced fields and the static fields, each by name."""


def register_validated_dataclass[Node: _HasPartitionedFields](cls: type[Node]) -> type[Node]:
    """Registers `cls` as a pytree node that JAX rebuilds without calling `__post_init__`.

    `jax.tree_util.register_dataclass` calls the constructor with tracers and placeholders, which
    validation would reject.

    Args:
        cls: A dataclass whose method `partition_fields` returns two dicts that together cover its
            fields. The values of the first are the node's children, in that order. Those of the
            second are static, and must be hashable.
    """

    def flatten_node(node: Node) -> tuple[Iterable[Any], _Structure]:
        traced_fields, static_fields = node.partition_fields()
        return tuple(traced_fields.values()), (tuple(traced_fields), tuple(static_fields.items()))

    def unflatten_node(structure: _Structure, children: Iterable[Any]) -> Node:
        traced_names, static_fields = structure
        node = object.__new__(cls)
        vars(node).update(static_fields)
        vars(node).update(zip(traced_names, children, strict=True))
        return node

    jax.tree_util.register_pytree_node(cls, flatten_node, unflatten_node)
    return cls
