"""Coordination among the processes of a pod. In a single process, each call runs locally.

Processes communicate through JAX's coordinator and not through the devices, whose collectives time
out when one process lags.
"""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src.distributed import global_state  # As in Orbax: the client has no public name.
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from jaxrobust.errors import InputError
from jaxrobust.runtime.gpu_assignment import select_local_gpus

_BARRIER_TIMEOUT_MS = 30 * 24 * 3600 * 1000  # The heartbeat detects a dead process.
_EXCHANGE_IDS = itertools.count()


def initialize_distributed(
    coordinator: str | None, process_count: int | None, process_index: int | None
) -> None:
    """Joins the pod. If all arguments are None, JAX detects Slurm, Open MPI or Cloud TPU.

    Args:
        coordinator: The address of process 0, as HOST:PORT.
        process_count: The number of processes.
        process_index: The index of this process, from 0.
    """
    is_given = [x is not None for x in (coordinator, process_count, process_index)]
    if any(is_given) and not (all(is_given) and ":" in str(coordinator)):
        raise InputError(
            "Pass all of coordinator (HOST:PORT), process_count and process_index, or none.",
            parameter="coordinator",
        )
    # The service would intercept the SIGTERM of a pre-emption. Any stage can safely be killed.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator,
            process_count,
            process_index,
            local_device_ids=select_local_gpus(os.environ),
            cluster_detection_method="deactivate" if coordinator else None,
        )
    except ValueError as error:
        raise InputError(
            f"Cannot find the other hosts: {error} Outside Slurm, Open MPI and Cloud TPU, pass "
            "coordinator (HOST:PORT), process_count and process_index.",
            parameter="coordinator",
        ) from error


def is_primary() -> bool:
    """Returns whether this is process 0."""
    return jax.process_index() == 0


def get_local_slice() -> slice:
    """Returns this process's slice of any list of work items."""
    return slice(jax.process_index(), None, jax.process_count())


def run_on_all(function: Callable[[], Any]) -> list[Any]:
    """Calls `function` in every process, and returns all of the results as JSON values.

    An InputError or OSError in one process is raised in all of them.
    """
    if jax.process_count() == 1:
        return [function()]
    try:
        message = {"result": function()}
    except (InputError, OSError) as error:
        _exchange_messages({"error": str(error)})
        raise
    messages = _exchange_messages(message)
    for index, message in enumerate(messages):
        if "error" in message:
            raise InputError(f"On host {index}: {message['error']}")
    return [message["result"] for message in messages]


def run_on_primary(function: Callable[[], Any]) -> Any:
    """Calls `function` in process 0, and returns its result in every process."""
    return run_on_all(function if is_primary() else lambda: None)[0]


@contextlib.contextmanager
def disable_compilation_cache() -> Iterator[None]:
    """Turns JAX's persistent compilation cache off, whichever directory it is set to.

    Only process 0 writes that cache. If it later gets a hit and another process does not, XLA's
    sharded autotuning waits up to 24 hours for a shard that process 0 never computes.
    """

    def set_enabled(is_enabled: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", is_enabled)
        reset_cache()  # JAX 0.11 reads the option only once after each reset.

    was_enabled = jax.config.values["jax_enable_compilation_cache"]
    set_enabled(False)
    try:
        yield
    finally:
        set_enabled(was_enabled)


def _exchange_messages(message: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the `message` of every process, in process order. It is a barrier."""
    exchange_id = next(_EXCHANGE_IDS)
    client = global_state.client
    assert client
    prefix = f"jaxrobust/{exchange_id}"
    client.key_value_set(f"{prefix}/{jax.process_index():09}", json.dumps(message))
    client.wait_at_barrier(prefix, _BARRIER_TIMEOUT_MS)
    if exchange_id and is_primary():
        client.key_value_delete(f"jaxrobust/{exchange_id - 1}")  # All have read it by now.
    return [json.loads(text) for _, text in sorted(client.key_value_dir_get(prefix))]
