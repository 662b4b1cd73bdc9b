"""Runs a kernel of `threads` on an NVIDIA GPU, through Pallas's Mosaic GPU backend.

Mosaic GPU keeps a scalar in one register of each thread, and lowers scalar arithmetic and loops to
per-thread instructions. Starting from the thread's index, those scalars differ between threads.
Only memory accesses, shuffles and barriers need inline MLIR, and all of that is in this module.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import gpu, llvm, nvvm

from jaxrobust.ops.pallas.threads import WARP_SIZE, Buffer, Launch, Reducer, ThreadGroup

_WARPGROUP_SIZE = 128
_MAX_REDUCED_VALUES = 3
_GLOBAL_ADDRESS_SPACE = 1
_SCALAR_LAYOUT = plgpu.Layout.WG_SPLAT(())


def run_on_gpu(launch: Launch, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """Runs the kernel on each row of the two-dimensional `inputs`, and returns rows of outputs."""
    row_count = len(inputs[0])
    group_count = launch.group_count
    block_size = launch.block_size
    cluster_size = launch.cluster_size
    outputs = [jax.ShapeDtypeStruct((row_count, *x.shape), x.dtype) for x in launch.outputs]
    partial_count = _MAX_REDUCED_VALUES * cluster_size * block_size // WARP_SIZE
    zeroed = (
        [jax.new_ref(jnp.zeros(x.shape, x.dtype)) for x in outputs] if launch.zero_outputs else []
    )
    uninitialised = [] if launch.zero_outputs else list(outputs)
    # The partial results of a reduction are in global memory for a cluster, else in shared memory.
    global_partials = jax.ShapeDtypeStruct((row_count * group_count, partial_count), jnp.int32)
    scratch = [plgpu.SMEM(x.shape, x.dtype) for x in launch.shared]
    buffer_count = len(inputs) + len(uninitialised)
    if cluster_size > 1:
        uninitialised.append(global_partials)
    else:
        scratch.insert(0, plgpu.SMEM((partial_count,), jnp.int32))

    def run_thread(*references: Any) -> None:
        flat_index = lax.axis_index("group")
        row, group_index = (f(flat_index, np.int32(group_count)) for f in (lax.div, lax.rem))
        buffers = [reference.at[row] for reference in (*references[:buffer_count], *zeroed)]
        partials, *shared_buffers = references[buffer_count:]
        partials = partials.at[flat_index] if cluster_size > 1 else partials
        group = _MosaicGroup(group_index, block_size, cluster_size, partials)
        launch.kernel(group, *buffers, *shared_buffers)

    results = plgpu.kernel(
        run_thread,
        out_type=tuple(uninitialised),
        scratch_types=scratch,
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
        ),
        grid=(row_count * group_count,),
        grid_names=("group",),
        cluster=(cluster_size,) if cluster_size > 1 else (),
        cluster_names=("block",) if cluster_size > 1 else (),
        num_threads=block_size // _WARPGROUP_SIZE,
        thread_name="warpgroup",
        kernel_name=launch.name,
    )(*inputs)
    return [jax.freeze(x) for x in zeroed] if launch.zero_outputs else list(results[: len(outputs)])


class _MosaicGroup(ThreadGroup):
    def __init__(
        self, group_index: jax.Array, block_size: int, cluster_size: int, partials: Buffer
    ) -> None:
        self.group_index = group_index
        self.thread_count = block_size * cluster_size
        self._is_cluster = cluster_size > 1
        self._partials = partials
        self.thread_index = _emit_inline(mgpu.utils.thread_idx, jnp.int32)
        if self._is_cluster:
            self.thread_index += block_size * lax.axis_index("block")

    def load(self, buffer: Buffer, index: ArrayLike, offset: int = 0) -> jax.Array:
        def emit_load(memref: ir.Value, index: ir.Value) -> ir.Value:
            return llvm.load(memref.type.element_type, _get_address(memref, index, offset))

        return _emit_inline(emit_load, buffer.dtype, buffer, jnp.asarray(index, jnp.int32))

    def store(
        self,
        buffer: Buffer,
        index: ArrayLike,
        value: ArrayLike,
        mask: ArrayLike = True,
        offset: int = 0,
    ) -> None:
        def emit_store(memref: ir.Value, index: ir.Value, value: ir.Value, mask: ir.Value) -> None:
            with mgpu.when(mask):
                llvm.store(value, _get_address(memref, index, offset))

        _emit_write(emit_store, buffer, index, value, mask)

    def add_atomically(
        self,
        buffer: Buffer,
        index: ArrayLike,
        value: ArrayLike,
        mask: ArrayLike = True,
        offset: int = 0,
    ) -> None:
        def emit_add(memref: ir.Value, index: ir.Value, value: ir.Value, mask: ir.Value) -> None:
            space, pointer = ("shared", "r") if mgpu.utils.is_smem_ref(memref) else ("global", "l")
            kind, register = ("f32", "f") if buffer.dtype == jnp.float32 else ("s32", "r")
            llvm.inline_asm(
                ir.Type.parse("!llvm.void"),
                [_get_address(memref, index, 0), value, mask],
                f"@$2 red.{space}.add.{kind} [$0+{offset * buffer.dtype.itemsize}], $1;",
                f"{pointer},{register},b,~{{memory}}",
                has_side_effects=True,
            )

        _emit_write(emit_add, buffer, index, value, mask)

    def synchronize(self) -> None:
        def emit_cluster_barrier() -> None:
            nvvm.cluster_arrive()  # It has release semantics, and the wait has acquire semantics.
            nvvm.cluster_wait()

        _emit_inline(emit_cluster_barrier if self._is_cluster else gpu.barrier, None)

    def shuffle(self, value: jax.Array, distance: ArrayLike) -> jax.Array:
        def emit_shuffle(value: ir.Value, lane: ir.Value) -> ir.Value:
            width = mgpu.c(WARP_SIZE, lane.type)
            return gpu.ShuffleOp(value, lane, width, gpu.ShuffleMode.IDX).shuffleResult

        lane = (self.thread_index + distance) & (WARP_SIZE - 1)
        return _emit_inline(emit_shuffle, value.dtype, value, lane)

    def reduce(self, reducer: Reducer, *values: jax.Array) -> list[jax.Array]:
        """Every warp reduces all partial results in one order, so all get the same bits."""
        warp_count = self.thread_count // WARP_SIZE
        lane = self.thread_index & (WARP_SIZE - 1)

        def reduce_warp(value: jax.Array) -> jax.Array:
            for distance in (16, 8, 4, 2, 1):
                value = reducer(value, self.shuffle(value, (lane ^ distance) - lane))
            return value

        def reduce_partials(value: jax.Array, offset: int) -> jax.Array:
            partials = []
            for first in range(0, warp_count, WARP_SIZE):
                warp = jnp.minimum(first + lane, warp_count - 1)
                partial = self.load(self._partials, warp, offset)
                partial = lax.bitcast_convert_type(partial, value.dtype)
                is_counted = first + lane < warp_count if reducer is lax.add else True
                partials.append(jnp.where(is_counted, partial, jnp.zeros_like(partial)))
            return reduce_warp(functools.reduce(reducer, partials))

        self.synchronize()  # Other warps may still be reading the previous partial results.
        for index, value in enumerate(values):
            bits = lax.bitcast_convert_type(reduce_warp(value), jnp.int32)
            self.store(self._partials, self.thread_index >> 5, bits, lane == 0, index * warp_count)
        self.synchronize()
        return [reduce_partials(value, index * warp_count) for index, value in enumerate(values)]


def _emit_write(
    emit: Callable[..., None], buffer: Buffer, index: ArrayLike, value: ArrayLike, mask: ArrayLike
) -> None:
    scalars = jnp.asarray(index, jnp.int32), jnp.asarray(value, buffer.dtype), jnp.asarray(mask)
    _emit_inline(emit, None, buffer, *scalars)


def _get_address(memref: ir.Value, index: ir.Value, offset: int) -> ir.Value:
    address = mgpu.utils.memref_ptr(memref)
    if not mgpu.utils.is_smem_ref(memref):  # A generic address would need slower instructions.
        address = llvm.addrspacecast(llvm.PointerType.get(_GLOBAL_ADDRESS_SPACE), address)
    for step in (index, offset):
        address = mgpu.utils.getelementptr(address, [step], memref.type.element_type)
    return address


def _emit_inline(emit: Callable[..., Any], result_dtype: Any, *operands: Any) -> Any:
    """Calls `emit` on the MLIR values of buffers and scalars, when the kernel is lowered."""
    is_scalar = [not operand.shape for operand in operands]

    def lower(_: object, *values: Any) -> Any:
        pairs = zip(values, is_scalar, strict=True)
        result = emit(*(value.registers.item() if scalar else value for value, scalar in pairs))
        if result_dtype is None:
            return None
        is_signed = mgpu.utils.is_signed(result_dtype)
        return mgpu.FragmentedArray.splat(result, (), is_signed=is_signed)

    result_type = None
    if result_dtype is not None:
        result_type = plgpu.ShapeDtypeStruct((), result_dtype, _SCALAR_LAYOUT)
    buffer_type = plgpu.RefType(write=result_dtype is None)
    operand_types = [_SCALAR_LAYOUT if scalar else buffer_type for scalar in is_scalar]
    return plgpu.inline_mgpu(arg_types=operand_types, return_type=result_type)(lower)(*operands)
