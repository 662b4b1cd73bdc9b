"""Maps a function over a short first axis, by a loop or by `vmap` as the backend profile says."""

from collections.abc import Callable
from typing import Any

import jax

from jaxrobust.runtime.backend import get_profile


def map_rows(function: Callable[..., Any], *arrays: jax.Array) -> Any:
    """Returns `jax.vmap(function)(*arrays)`.

    A CPU loops over the rows instead. A `lax.cond` in `function` then runs only one branch, and
    XLA cannot fuse the arithmetic that produces `arrays` into a scalar gather or scatter.
    """
    if get_profile().batches_transforms:
        return jax.vmap(function)(*arrays)
    return jax.lax.map(lambda rows: function(*rows), arrays)
