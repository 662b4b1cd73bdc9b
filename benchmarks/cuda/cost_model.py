"""A model of an H100's time for a compiled program. No constant here was fitted to a GPU run.

A kernel takes the longer of its memory traffic and its products, plus a launch. A Pallas kernel
that loops takes the longer of its dependent steps and its instructions, which were counted in its
machine code. The model knows nothing of caches, or of kernels that overlap.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from benchmarks.cuda.hlo import Conditional, Kernel, Loop, Node
from benchmarks.cuda.trip_counts import Step

_BYTES_PER_SECOND = 3e12
_FLOPS_PER_SECOND = {False: 600e12, True: 40e12}  # By whether the operands are float32.
_LAUNCH_SECONDS = 2e-6
_HOST_WAIT_SECONDS = 12e-6  # For the host to read a condition and launch what follows it.
_INSTRUCTIONS_PER_SECOND = 132 * 128 * 1.75e9 / 2  # Over all threads, at half the peak rate.
_BARRIER_SECONDS = 60e-9  # One exchange through shared memory.
_CACHE_READ_SECONDS = 0.7e-6  # One dependent round of reads from L2, in a busy block.
_CONCURRENT_CLUSTERS, _CLUSTER_THREADS = 16, 4096


@dataclasses.dataclass
class Cost:
    """Totals over one run of a program."""

    launch_count: int = 0
    host_wait_count: int = 0
    byte_count: int = 0
    kernel_seconds: float = 0

    @property
    def seconds(self) -> float:
        overhead = self.launch_count * _LAUNCH_SECONDS + self.host_wait_count * _HOST_WAIT_SECONDS
        return self.kernel_seconds + overhead


def model_cost(nodes: list[Node], passes: list[list[Step]], image_size: int) -> Cost:
    """Returns the cost of `nodes`, whose dynamic loops take the steps of `passes` in turn."""
    cost = Cost()
    remaining_passes = iter(passes)
    for kernel, step in _list_launches(nodes, remaining_passes, None):
        if kernel is None:
            cost.host_wait_count += 1
            continue
        cost.launch_count += 1
        cost.kernel_seconds += model_kernel_seconds(kernel, step, image_size)
        cost.byte_count += count_bytes(kernel, step, image_size)
    return cost


def _list_launches(
    nodes: list[Node], passes: Iterator[list[Step]], step: Step | None
) -> Iterator[tuple[Kernel | None, Step | None]]:
    """Yields each kernel as it runs, and None for each wait for the host."""
    for node in nodes:
        match node:
            case Kernel():
                yield node, step
            case Loop(trip_count=None):
                for inner_step in next(passes):
                    yield None, inner_step
                    yield from _list_launches(node.body, passes, inner_step)
            case Loop():
                for _ in range(node.trip_count):
                    yield from _list_launches(node.body, passes, step)
            case Conditional():
                yield None, step
                branch = node.branches[step.branch] if step else max(node.branches, key=len)
                yield from _list_launches(branch, passes, step)


def count_bytes(kernel: Kernel, step: Step | None, image_size: int) -> int:
    """Total variation reads and writes 13 images in an iteration, and 24 more to undo one."""
    if not kernel.pallas_name.startswith("total_variation"):
        return kernel.byte_count
    image_count = 37 if kernel.pallas_name.endswith("gradient") else 13
    return int(step.parameters["iterations"].sum()) * image_count * 12 * image_size**2


def model_kernel_seconds(kernel: Kernel, step: Step | None, image_size: int) -> float:
    seconds = max(
        count_bytes(kernel, step, image_size) / _BYTES_PER_SECOND,
        kernel.flop_count / _FLOPS_PER_SECOND[kernel.is_float32],
    )
    if kernel.pallas_name:
        seconds = max(seconds, _model_loop_seconds(kernel.pallas_name, step, image_size))
    return seconds


def _model_loop_seconds(name: str, step: Step, image_size: int) -> float:
    """Where a step launches a kernel twice, each launch gets half of the step's total."""
    parameters, pixel_count = step.parameters, image_size**2
    match name:
        case "seams":
            seam_count = (parameters["columns"].max() + parameters["rows"].max()) / 2 + 1
            return seam_count * image_size * _BARRIER_SECONDS
        case "total_variation" | "total_variation_gradient":
            iterations = parameters["iterations"]
            chain_length = max(iterations.max(), iterations.sum() / _CONCURRENT_CLUSTERS)
            round_count = (2 if name == "total_variation" else 4) * pixel_count / _CLUSTER_THREADS
            return chain_length * math.ceil(round_count) * _CACHE_READ_SECONDS
        case "disk_sum":
            tap_count = (math.pi * parameters["radius"] ** 2).sum()
            return 7 * tap_count * pixel_count / _INSTRUCTIONS_PER_SECOND
        case "patch_means" | "patch_means_gradient":
            # For one pixel and shift, halo included: with joint channels, and with separate ones.
            instructions = (60, 106) if name == "patch_means" else (90, 131)
            counts = (2 * parameters["reach"] + 1) ** 2 * np.where(
                parameters["joint"], *instructions
            )
            return counts.sum() / 2 * pixel_count / _INSTRUCTIONS_PER_SECOND
        case "select":
            return 4 * (math.ceil(pixel_count / 8192) * _CACHE_READ_SECONDS + 40 * _BARRIER_SECONDS)
        case "count_distinct":
            return 2 * 3 * math.ceil(pixel_count / 2048) * _CACHE_READ_SECONDS
        case _:
            return 200 * _BARRIER_SECONDS
