"""Launches a kernel of `threads`: compiled on a CUDA device, and emulated on any other."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import batching, mlir
from jax.typing import ArrayLike

from jaxrobust.ops.pallas.threads import EmulatedGroup, Launch, run_loop
from jaxrobust.runtime.fingerprint import KERNEL_PREFIX

MAX_BLOCK_SIZE = 1024

ArraySpec = jax.ShapeDtypeStruct


def launch_kernel(
    kernel: Callable[..., None],
    inputs: Sequence[ArrayLike],
    outputs: Sequence[ArraySpec],
    *,
    name: str,
    block_size: int,
    group_count: int = 1,
    cluster_size: int = 1,
    shared: Sequence[ArraySpec] = (),
    zero_outputs: bool = False,
) -> list[jax.Array]:
    """Calls `kernel(group, *inputs, *outputs, *shared)` on flattened buffers.

    It has no gradient. Under `vmap` it is still one launch, with more groups.

    Args:
        kernel: A function of a `ThreadGroup` and the buffers.
        inputs: Arrays of 32-bit values, which the kernel must not write.
        outputs: The arrays that it writes in global memory, workspaces included.
        name: The name in profiles.
        block_size: The threads in a block: a multiple of 128, up to `MAX_BLOCK_SIZE`.
        group_count: The number of groups. They cannot synchronise with each other.
        cluster_size: The blocks in a group, up to 8.
        shared: One-dimensional uninitialised buffers for each group, which must be one block.
        zero_outputs: Whether the outputs start as zeros. If not, they are uninitialised.
    """
    flat_outputs = tuple(ArraySpec((math.prod(x.shape),), x.dtype) for x in outputs)
    launch = Launch(
        kernel,
        name,
        flat_outputs,
        tuple(shared),
        block_size,
        group_count,
        cluster_size,
        zero_outputs,
    )

    def bind(*rows: jax.Array) -> list[jax.Array]:
        return _launch_p.bind(*rows, launch=launch)

    bind.__name__ = KERNEL_PREFIX + name
    results = jax.jit(bind)(*(lax.stop_gradient(jnp.reshape(x, (1, -1))) for x in inputs))
    return [result.reshape(spec.shape) for result, spec in zip(results, outputs, strict=True)]


def _evaluate_abstractly(*rows: Any, launch: Launch) -> list[Any]:
    """Under `shard_map`, the outputs vary over each mesh axis that any input varies over."""
    varying = frozenset().union(*(row.manual_axis_type.varying for row in rows))
    axis_type = jax.sharding.ManualAxisType(varying=varying)
    template = rows[0].update(manual_axis_type=axis_type, weak_type=False)
    return [
        template.update(shape=(rows[0].shape[0], *x.shape), dtype=x.dtype) for x in launch.outputs
    ]


def _merge_rows(rows: Sequence[jax.Array], axes: Sequence[int | None], launch: Launch) -> tuple:
    size = next(row.shape[axis] for row, axis in zip(rows, axes, strict=True) if axis is not None)
    stacked = (
        batching.bdim_at_front(row, axis, size) for row, axis in zip(rows, axes, strict=True)
    )
    results = _launch_p.bind(*(lax.collapse(x, 0, 2) for x in stacked), launch=launch)
    return [x.reshape(size, -1, x.shape[1]) for x in results], [0] * len(results)


def _run_on_gpu(*rows: jax.Array, launch: Launch) -> list[jax.Array]:
    from jaxrobust.ops.pallas.mosaic import run_on_gpu  # Importing Pallas takes 0.3 s.

    return jax.jit(functools.partial(run_on_gpu, launch))(rows)


def _emulate_kernel(*rows: jax.Array, launch: Launch) -> list[jax.Array]:
    def allocate(spec: ArraySpec, is_zero: bool = False) -> jax.Ref:
        """Fills uninitialised memory with values that expose a read of it."""
        invalid = jnp.nan if spec.dtype == jnp.float32 else 0x55555555
        return jax.new_ref(jnp.full(spec.shape, 0 if is_zero else invalid, spec.dtype))

    def run_row(inputs: Sequence[jax.Array]) -> list[jax.Array]:
        outputs = [allocate(spec, launch.zero_outputs) for spec in launch.outputs]

        def run_group(group_index: jax.Array, _: None) -> None:
            group = EmulatedGroup(group_index, launch.block_size * launch.cluster_size)
            launch.kernel(group, *inputs, *outputs, *map(allocate, launch.shared))

        run_loop(launch.group_count, run_group)
        return [jax.freeze(output) for output in outputs]

    return jax.jit(functools.partial(lax.map, run_row))(rows)


# As a primitive, a kernel is traced only when it is lowered: once, and for one platform.
_launch_p = core.Primitive("jaxrobust_launch")
_launch_p.multiple_results = True
_launch_p.def_abstract_eval(_evaluate_abstractly)
_launch_p.def_impl(_emulate_kernel)  # Reached only under jax.disable_jit.
batching.primitive_batchers[_launch_p] = _merge_rows
mlir.register_lowering(_launch_p, mlir.lower_fun(_emulate_kernel))
mlir.register_lowering(_launch_p, mlir.lower_fun(_run_on_gpu), platform="cuda")
