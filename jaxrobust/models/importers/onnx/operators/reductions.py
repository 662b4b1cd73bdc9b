"""Operators that reduce or accumulate along axes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrobust.models.importers.onnx.operators.base import (
    Array,
    Operator,
    get_namespace,
    is_floating,
    list_integers,
    widen_to_float32,
)


def _get_limits(x: Array) -> tuple[Any, Any]:
    """Returns the least and the greatest value of the dtype of `x`."""
    if x.dtype == bool:
        return False, True
    return (-np.inf, np.inf) if is_floating(x) else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)


def _compute_l2_norm(x: Array, **options: Any) -> Array:
    """Returns the norm, whose gradient at 0 is 0, as in PyTorch. `options` are those of `sum`."""
    xp = get_namespace(x)
    squares = (x * x).sum(**options)
    is_zero = squares == 0
    return xp.where(is_zero, 0, xp.sqrt(xp.where(is_zero, 1, squares)))


_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "ReduceL1": lambda x, **options: abs(x).sum(**options),
    "ReduceL2": _compute_l2_norm,
    "ReduceLogSumExp": jax.nn.logsumexp,
    "ReduceMax": lambda x, **options: x.max(initial=_get_limits(x)[0], **options),
    "ReduceMean": lambda x, **options: x.mean(**options),
    "ReduceMin": lambda x, **options: x.min(initial=_get_limits(x)[1], **options),
    "ReduceProd": lambda x, **options: x.prod(**options),
    "ReduceSum": lambda x, **options: x.sum(**options),
    "ReduceSumSquare": lambda x, **options: (x * x).sum(**options),
}


def _make_reduction(reduce: Callable[..., Array]) -> Operator:
    def reduce_axes(
        x: Array, axes: Array = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Array:
        axis = () if axes is None else tuple(list_integers(axes))
        if not axis and not noop_with_empty_axes:
            axis = tuple(range(x.ndim))
        return reduce(widen_to_float32(x), axis=axis, keepdims=bool(keepdims)).astype(x.dtype)

    return Operator(reduce_axes, (1,))


def _make_index_reduction(name: str) -> Operator:
    def find_index(
        x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Array:
        xp = get_namespace(x)
        if select_last_index:
            return x.shape[axis] - 1 - find_index(xp.flip(x, axis), axis=axis, keepdims=keepdims)
        return getattr(xp, name)(x, axis, keepdims=bool(keepdims))

    return Operator(find_index)


def _accumulate_sum(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
    xp = get_namespace(x)
    if reverse:
        sums = _accumulate_sum(xp.flip(x, axis.item()), axis, exclusive=exclusive)
        return xp.flip(sums, axis.item())
    sums = xp.cumulative_sum(x, axis=axis.item(), dtype=x.dtype, include_initial=bool(exclusive))
    return xp.delete(sums, -1, axis.item()) if exclusive else sums


OPERATORS = {
    **{name: _make_reduction(reduce) for name, reduce in _REDUCTIONS.items()},
    "ArgMax": _make_index_reduction("argmax"),
    "ArgMin": _make_index_reduction("argmin"),
    "CumSum": Operator(_accumulate_sum, (1,)),
}
