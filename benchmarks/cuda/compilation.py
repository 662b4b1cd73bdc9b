"""Compiles for an H100 from its description. It needs the `cuda13` extra, and no driver."""

import dataclasses
import functools
import time
from collections.abc import Callable

import jax
from jax.experimental import topologies

from benchmarks.cuda import hlo
from jaxrobust.runtime.backend import use_profile

# NVIDIA's figures for the H100 SXM, as XLA's `GpuTargetConfigProto`.
_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 2**10,
    "threads_per_core_limit": 2**11,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3_350 * 10**9,
    "device_memory_size": 79 * 2**30,
    "cuda_compute_capability": "{ major: 9 }",
}


@dataclasses.dataclass(frozen=True)
class CompiledProgram:
    """What XLA made of a program. `cpu_seconds` covers tracing, lowering and compiling."""

    nodes: list[hlo.Node]
    temporary_bytes: int
    cpu_seconds: float

    @property
    def kernel_count(self) -> int:
        """Static loops are multiplied out. A data-dependent loop and each branch count once."""
        return sum(count for x, count in hlo.walk_nodes(self.nodes) if isinstance(x, hlo.Kernel))

    @property
    def dynamic_loop_count(self) -> int:
        loops = (x for x, _ in hlo.walk_nodes(self.nodes) if isinstance(x, hlo.Loop))
        return sum(loop.trip_count is None for loop in loops)


@functools.cache
def get_mesh() -> jax.sharding.Mesh:
    """Returns a mesh of one H100, for which programs can be compiled but not run."""
    jax.devices()  # Starting a backend registers the CUDA plugin.
    fields = " ".join(f"{name}: {value}" for name, value in _DEVICE.items())
    versions = "runtime_version { major: 13 } dnn_version_info { major: 9 minor: 7 }"
    target = f'gpu_device_info {{ {fields} }} platform_name: "CUDA" {versions}'
    topology = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1")
    return jax.sharding.Mesh(topology.devices, ("batch",))


def compile_program(function: Callable, *arguments: object) -> CompiledProgram:
    """Compiles `function` under the GPU's profile, for the shapes of `arguments`."""
    sharding = jax.NamedSharding(get_mesh(), jax.P())
    start = time.process_time()
    shapes = jax.eval_shape(lambda *x: x, *arguments)
    shapes = jax.tree.map(lambda x: x.update(sharding=sharding), shapes)
    with use_profile("gpu"):
        jitted = function if hasattr(function, "lower") else jax.jit(function)
        compiled = jitted.lower(*shapes).compile()
    seconds = time.process_time() - start
    temporary_bytes = compiled.memory_analysis().temp_size_in_bytes
    return CompiledProgram(hlo.parse_program(compiled.as_text()), temporary_bytes, seconds)
