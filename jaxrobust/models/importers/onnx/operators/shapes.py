"""Operators that create, reshape, join or split tensors."""

import math

import numpy as np

from jaxrobust.models.importers.onnx.operators.base import (
    Array,
    Operator,
    get_namespace,
    list_integers,
    require_supported,
)
from jaxrobust.runtime.batching import ceil_div


def _get_shape(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


def _fill_shape(shape: Array, *, value: Array = None) -> Array:
    return np.broadcast_to(np.float32(0) if value is None else value.flat[0], list_integers(shape))


def _make_range(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    require_supported("stash_type", stash_type, (1,))
    return np.arange(start.item(), limit.item(), delta.item()).astype(start.dtype)


def _reshape_tensor(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    lengths = list_integers(shape)
    if not allowzero:
        lengths = [length or x.shape[axis] for axis, length in enumerate(lengths)]
    return x.reshape(lengths)


def flatten_to_matrix(x: Array, *, axis: int = 1) -> Array:
    """Returns `x` with the axes before `axis` as its rows, and the others as its columns."""
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _remove_unit_axes(x: Array, axes: Array = None) -> Array:
    return x.squeeze(None if axes is None else tuple(list_integers(axes)))


def _insert_unit_axes(x: Array, axes: Array) -> Array:
    return get_namespace(x).expand_dims(x, list_integers(axes))


def _broadcast_tensor(x: Array, shape: Array) -> Array:
    return get_namespace(x).broadcast_to(x, np.broadcast_shapes(x.shape, list_integers(shape)))


def _split_axis(
    x: Array, split: Array = None, *, axis: int = 0, num_outputs: int = 0, output_count: int
) -> tuple[Array, ...]:
    if split is None:
        split = [ceil_div(x.shape[axis], num_outputs or output_count)] * output_count
    return tuple(get_namespace(x).split(x, np.cumsum(split)[:-1].tolist(), axis))


def _split_to_sequence(
    x: Array, split: Array = None, *, axis: int = 0, keepdims: int = 1
) -> list[Array]:
    if split is None and not keepdims:
        return list(get_namespace(x).unstack(x, axis=axis))
    if split is None or split.ndim == 0:
        length = 1 if split is None else int(split)
        split = [length] * ceil_div(x.shape[axis], length)
    return list(_split_axis(x, split, axis=axis, output_count=len(split)))


def _pad_tensor(
    x: Array,
    pads: Array,
    constant_value: Array = None,
    axes: Array = None,
    *,
    mode: str = "constant",
    value: float = 0,  # `constant_value` before opset 11.
) -> Array:
    require_supported("mode", mode, ("constant", "reflect", "edge", "wrap"))
    widths = np.zeros((x.ndim, 2), int)
    widths[slice(None) if axes is None else list_integers(axes)] = np.reshape(pads, (2, -1)).T
    xp = get_namespace(x, constant_value)
    additions = np.maximum(widths, 0).tolist()
    crops = tuple(
        slice(max(-before, 0), min(after, 0) or None) for before, after in widths.tolist()
    )
    if mode != "constant":
        return xp.pad(x[crops], additions, mode)
    fill_value = value if constant_value is None else constant_value.reshape(())
    return xp.pad(x, additions, constant_values=fill_value)[crops]


def _move_depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    require_supported("mode", mode, ("DCR", "CRD"))
    count, _, height, width = x.shape
    if mode == "DCR":
        x = x.reshape(count, blocksize, blocksize, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(count, -1, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(count, -1, height * blocksize, width * blocksize)


def _move_space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    require_supported("mode", mode, ("DCR", "CRD"))
    count, channels, height, width = x.shape
    x = x.reshape(count, channels, height // blocksize, blocksize, width // blocksize, blocksize)
    x = x.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape(count, -1, height // blocksize, width // blocksize)


OPERATORS = {
    "Concat": Operator(lambda *inputs, axis: get_namespace(*inputs).concatenate(inputs, axis)),
    "ConstantOfShape": Operator(_fill_shape, (0,)),
    "DepthToSpace": Operator(_move_depth_to_space),
    "Expand": Operator(_broadcast_tensor, (1,)),
    "Flatten": Operator(flatten_to_matrix),
    "Pad": Operator(_pad_tensor, (1, 3)),
    "Range": Operator(_make_range, (0, 1, 2)),
    "Reshape": Operator(_reshape_tensor, (1,)),
    "SequenceAt": Operator(lambda sequence, index: sequence[index.item()], (1,)),
    "Shape": Operator(_get_shape),
    "Size": Operator(lambda x: np.int64(x.size)),
    "SpaceToDepth": Operator(_move_space_to_depth),
    "Split": Operator(_split_axis, (1,)),
    "SplitToSequence": Operator(_split_to_sequence, (1,)),
    "Squeeze": Operator(_remove_unit_axes, (1,)),
    "Tile": Operator(lambda x, repeats: get_namespace(x).tile(x, list_integers(repeats)), (1,)),
    "Transpose": Operator(lambda x, *, perm=None: x.transpose(perm)),
    "Unsqueeze": Operator(_insert_unit_axes, (1,)),
}
