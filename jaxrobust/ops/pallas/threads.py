"""The programming model of the kernels: scalar JAX code that a group of threads runs together.

A kernel is a function `(group, *buffers)`. It may use elementwise `jax.numpy` functions and `lax`
loops on 32-bit values. Loop bounds must be equal in all threads of a group.

On a GPU a value is one scalar in each thread. `EmulatedGroup` instead runs the threads in lockstep,
with a vector for each value that differs between them, so the same kernel runs on any backend.
It checks indices and arithmetic, but cannot detect a missing `synchronize`.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxrobust.runtime.batching import ceil_div

WARP_SIZE = 32

Buffer = Any  # A mutable one-dimensional array, accessed only through a `ThreadGroup`.
Reducer = Callable[[jax.Array, jax.Array], jax.Array]  # `lax.add` or `lax.min`.


@dataclasses.dataclass(frozen=True)
class Launch:
    """The arguments of `launch.launch_kernel`, with flattened `outputs`."""

    kernel: Callable[..., None]
    name: str
    outputs: tuple[jax.ShapeDtypeStruct, ...]
    shared: tuple[jax.ShapeDtypeStruct, ...]
    block_size: int
    group_count: int
    cluster_size: int
    zero_outputs: bool


def run_loop[Carry](
    count: ArrayLike, body: Callable[[jax.Array, Carry], Carry], carry: Any = None
) -> Carry:
    """Returns `lax.fori_loop(0, count, body, carry)`, with an int32 index even under x64."""
    return lax.fori_loop(jnp.int32(0), jnp.asarray(count, jnp.int32), body, carry)


class ThreadGroup(abc.ABC):
    """Threads that can synchronise: a CUDA thread block, or a cluster of blocks.

    Attributes:
        group_index: The index of this group among those that share the same buffers.
        thread_index: The index of this thread in the group.
        thread_count: The number of threads in the group.
    """

    group_index: jax.Array
    thread_index: jax.Array
    thread_count: int

    @abc.abstractmethod
    def load(self, buffer: Buffer, index: ArrayLike, offset: int = 0) -> jax.Array:
        """Returns `buffer[index + offset]`. The static `offset` costs no instruction."""

    @abc.abstractmethod
    def store(
        self,
        buffer: Buffer,
        index: ArrayLike,
        value: ArrayLike,
        mask: ArrayLike = True,
        offset: int = 0,
    ) -> None:
        """Sets `buffer[index + offset]` where `mask` holds. Of colliding threads, one wins."""

    @abc.abstractmethod
    def add_atomically(
        self,
        buffer: Buffer,
        index: ArrayLike,
        value: ArrayLike,
        mask: ArrayLike = True,
        offset: int = 0,
    ) -> None:
        """Adds `value` to `buffer[index + offset]` where `mask` holds."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Waits for all threads of the group, and makes their earlier stores visible."""

    @abc.abstractmethod
    def shuffle(self, value: jax.Array, distance: ArrayLike) -> jax.Array:
        """Returns `value` from the thread `distance` further on, cyclically within the warp."""

    @abc.abstractmethod
    def reduce(self, reducer: Reducer, *values: jax.Array) -> list[jax.Array]:
        """Reduces each of up to three `values` over the group's threads, and synchronises."""

    def broadcast(self, value: ArrayLike, dtype: Any = jnp.int32) -> jax.Array:
        """Returns `value` as the initial state of a loop variable that differs between threads."""
        return jnp.full_like(self.thread_index, value, dtype)

    def for_each[Carry](
        self, count: int, body: Callable[[jax.Array, jax.Array, Carry], Carry], carry: Any = None
    ) -> Carry:
        """Distributes `range(count)` over the threads, and calls `body(index, in_range, carry)`.

        A thread with no index left gets `count - 1`, with `in_range` false.
        """

        def run_iteration(iteration: jax.Array, carry: Carry) -> Carry:
            index = iteration * self.thread_count + self.thread_index
            return body(jnp.minimum(index, count - 1), index < count, carry)

        return run_loop(ceil_div(count, self.thread_count), run_iteration, carry)


class EmulatedGroup(ThreadGroup):
    """Runs all threads as one vector program, on `jax.Ref` buffers."""

    def __init__(self, group_index: jax.Array, thread_count: int) -> None:
        self.group_index = group_index
        self.thread_count = thread_count
        self.thread_index = jnp.arange(thread_count, dtype=jnp.int32)

    def load(self, buffer: Buffer, index: ArrayLike, offset: int = 0) -> jax.Array:
        """An index out of bounds, which a GPU would not check, gives NaN or the least integer."""
        indexer = buffer[...].at[jnp.asarray(index) + offset]
        return indexer.get(mode="fill", wrap_negative_indices=False)

    def store(
        self,
        buffer: Buffer,
        index: ArrayLike,
        value: ArrayLike,
        mask: ArrayLike = True,
        offset: int = 0,
    ) -> None:
        buffer[...] = self._select_elements(buffer, index, mask, offset).set(value, mode="drop")

    def add_atomically(
        self,
        buffer: Buffer,
        index: ArrayLike,
        value: ArrayLike,
        mask: ArrayLike = True,
        offset: int = 0,
    ) -> None:
        buffer[...] = self._select_elements(buffer, index, mask, offset).add(value, mode="drop")

    def synchronize(self) -> None:
        """Lockstep threads are always synchronised."""

    def shuffle(self, value: jax.Array, distance: ArrayLike) -> jax.Array:
        lane = self.thread_index % WARP_SIZE
        source = self.thread_index - lane + (lane + distance) % WARP_SIZE
        # The barrier keeps XLA from recomputing `value` inside every gather.
        return lax.optimization_barrier(value).at[source].get(mode="promise_in_bounds")

    def reduce(self, reducer: Reducer, *values: jax.Array) -> list[jax.Array]:
        reduce_vector = jnp.sum if reducer is lax.add else jnp.min
        return [reduce_vector(value).astype(value.dtype) for value in values]

    def _select_elements(
        self, buffer: Buffer, index: ArrayLike, mask: ArrayLike, offset: int
    ) -> Any:
        return buffer[...].at[jnp.where(mask, self.broadcast(offset) + index, buffer.size)]
