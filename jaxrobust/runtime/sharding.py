"""Meshes, and data parallelism over them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

BATCH_AXIS = "batch"  # Devices along this axis hold different rows of a batch.
SAMPLE_AXIS = "samples"  # Devices along this axis hold the same rows, and compute other samples.


def make_local_mesh(sample_axis_size: int | None = None) -> Mesh:
    """Returns a mesh of this process's devices.

    Args:
        sample_axis_size: A divisor of the device count, for a mesh with the axes (BATCH_AXIS,
            SAMPLE_AXIS). With None, the mesh has BATCH_AXIS alone.
    """
    devices = np.array(jax.local_devices())
    if sample_axis_size is None:
        return Mesh(devices, (BATCH_AXIS,))
    return Mesh(devices.reshape(-1, sample_axis_size), (BATCH_AXIS, SAMPLE_AXIS))


def make_global_mesh() -> Mesh:
    """Returns a mesh with BATCH_AXIS over the devices of all processes, in process order."""
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    return Mesh(np.array(devices), (BATCH_AXIS,))


def make_replicated_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that gives every device a full copy."""
    return NamedSharding(mesh, PartitionSpec())


def make_batch_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that splits an array's leading axis evenly over BATCH_AXIS."""
    return NamedSharding(mesh, PartitionSpec(BATCH_AXIS))


def put_replicated[Tree](tree: Tree, mesh: Mesh) -> Tree:
    """Returns `tree` with a full copy of each leaf on every device of `mesh`."""
    return jax.device_put(tree, make_replicated_sharding(mesh))


def put_sharded[Tree](batch: Tree, mesh: Mesh) -> Tree:
    """Returns `batch` on the devices of `mesh`, split as `shard_over_batch` splits it."""
    shardings = jax.tree.map(lambda leaf: NamedSharding(mesh, _get_batch_spec(leaf)), batch)
    return jax.device_put(batch, shardings)


def shard_over_batch[Replicated, Batch, Output](
    function: Callable[[Replicated, Batch], Output], mesh: Mesh
) -> Callable[[Replicated, Batch], Output]:
    """Returns a function in which each device of `mesh` calls `function` on its shard of a batch.

    Args:
        function: Takes a pytree that is replicated, and a pytree whose leaves are split along their
            leading axis. Scalar leaves are replicated. The devices' outputs are concatenated along
            their leading axis, and must be equal along SAMPLE_AXIS.
        mesh: A mesh with BATCH_AXIS.
    """

    def call_sharded(replicated: Replicated, batch: Batch) -> Output:
        sharded_function = jax.shard_map(
            function,
            mesh=mesh,
            in_specs=(PartitionSpec(), jax.tree.map(_get_batch_spec, batch)),
            out_specs=PartitionSpec(BATCH_AXIS),
            check_vma=False,  # User-defined functions may hold loops and callbacks that it rejects.
        )
        return sharded_function(replicated, batch)

    return call_sharded


def match_varying_axes[Tree](value: Tree, *others: Any) -> Tree:
    """Returns `value`, typed as varying over every mesh axis that any of `others` varies over.

    A `shard_map` with `check_vma=True`, as a user may write one, requires a loop's carry to keep
    its varying axes, and the branches of a conditional to agree on theirs.

    Args:
        value: An array or a pytree of arrays. Its shapes, dtypes and values do not change.
        *others: Arrays of any shape and dtype.
    """

    def add_zeros(leaf: Any) -> Any:
        for other in others:
            leaf = leaf + jnp.zeros_like(other, jnp.result_type(leaf), shape=())
        return leaf

    return jax.tree.map(add_zeros, value)


def _get_batch_spec(leaf: Any) -> PartitionSpec:
    return PartitionSpec(BATCH_AXIS) if getattr(leaf, "ndim", 0) else PartitionSpec()
