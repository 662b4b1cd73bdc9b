"""Assigns a node's GPUs to its Slurm or Open MPI tasks.

JAX's default gives task i of a node the GPU with index i. That index does not exist if Slurm has
bound one GPU to each task, and it leaves GPUs idle if there are fewer tasks than GPUs.
"""

from collections.abc import Mapping

import numpy as np

from jaxrobust.errors import InputError


def select_local_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Returns `local_device_ids` for `jax.distributed.initialize`.

    An empty list selects every visible GPU, and None leaves the choice to JAX.
    """
    if environment.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    # As in JAX, Open MPI comes first: under mpirun, Slurm's variables describe its daemon.
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:
        task_index = int(environment["OMPI_COMM_WORLD_LOCAL_RANK"])
        task_count = int(environment["OMPI_COMM_WORLD_LOCAL_SIZE"])
        is_bound = False
    elif "SLURM_STEP_NODELIST" in environment and "SLURM_GTIDS" in environment:
        task_index = int(environment["SLURM_LOCALID"])
        task_count = len(environment["SLURM_GTIDS"].split(","))
        is_bound = _has_slurm_binding(environment)
    else:
        return None
    gpu_count = _count_visible_gpus(environment)
    if task_count == 1 or is_bound or gpu_count == 1:
        return []
    if not gpu_count:
        return None
    if gpu_count < task_count:
        raise InputError(
            f"{task_count} tasks on this node share {gpu_count} GPUs. Start at most one task for "
            "each GPU, or set JAX_LOCAL_DEVICE_IDS in each task."
        )
    return np.array_split(np.arange(gpu_count), task_count)[task_index].tolist()


def _count_visible_gpus(environment: Mapping[str, str]) -> int:
    """Returns the number of GPUs visible to this task, or 0 if `environment` lacks it."""
    if "CUDA_VISIBLE_DEVICES" not in environment:  # As under --gpu-bind=none.
        return int(environment.get("SLURM_GPUS_ON_NODE", 0))
    return len([name for name in environment["CUDA_VISIBLE_DEVICES"].split(",") if name])


def _has_slurm_binding(environment: Mapping[str, str]) -> bool:
    """Returns whether Slurm has already bound this task to a subset of the GPUs."""
    gpu_count = _count_visible_gpus(environment)
    per_task = environment.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]  # [TYPE:]COUNT
    return per_task == str(gpu_count) or gpu_count < int(environment.get("SLURM_GPUS_ON_NODE", 0))
