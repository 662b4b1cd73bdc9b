"""Orders a batch's transforms on an accelerator into few steps that each have a static shape.

A step applies one transform to a tile of the images for which it is next in the chain, whatever
their positions. Images that do not fit the tile wait for a later step, so none is dropped. Because
a chain holds a transform at most once, an expensive transform usually takes one or two steps for
the full batch, where routing by position would take one for each position.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# A tile holds this fraction of a transform's expected images, plus one standard deviation.
_CHEAP_TILE_FRACTION = 0.3
_EXPENSIVE_TILE_FRACTION = 0.6
_EXPENSIVE_WEIGHT = 8.0  # The relative cost of running an expensive transform on a partial tile.


class Tile(NamedTuple):
    """The images of one step. Both arrays have shape (tile_size,).

    Attributes:
        rows: Their indices in the batch. That of a padding entry is the batch size, so that reads
            are filled and writes are dropped.
        positions: Their positions in their chains.
    """

    rows: jax.Array
    positions: jax.Array


class TransformStage[State](NamedTuple):
    """One transform, as the scheduler sees it.

    Attributes:
        apply: Returns the state after the transform of one tile.
        tile_size: The number of entries in that tile.
        is_expensive: Whether a step is slow even if its tile is nearly empty.
    """

    apply: Callable[[State, Tile], State]
    tile_size: int
    is_expensive: bool


def choose_tile_size(expected_count: float, is_expensive: bool) -> int:
    """Returns the tile size for a transform that is in `expected_count` chains of a batch."""
    fraction = _EXPENSIVE_TILE_FRACTION if is_expensive else _CHEAP_TILE_FRACTION
    mean = fraction * expected_count
    return math.ceil(mean + math.sqrt(mean))


def run_schedule[State](
    stages: Sequence[TransformStage[State]],
    stage_indices: jax.Array,
    state: State,
    reverse: bool = False,
) -> State:
    """Applies the stages of each row of `stage_indices` in order, and returns the final `state`.

    Args:
        stages: The transforms. A tile size must not exceed the number of rows.
        stage_indices: Indices into `stages` followed by -1, with shape (images, positions).
        state: The arrays that the stages read and update.
        reverse: Whether each chain runs from its last position to its first.
    """
    row_count, position_count = stage_indices.shape
    lengths = (stage_indices >= 0).sum(1, jnp.int32)
    rows, columns = (jnp.arange(count, dtype=jnp.int32) for count in stage_indices.shape)
    tile_sizes = jnp.array([stage.tile_size for stage in stages], jnp.int32)
    weights = jnp.array([_EXPENSIVE_WEIGHT if x.is_expensive else 1 for x in stages], jnp.float32)
    # Shape (stages, images, positions).
    is_stage = stage_indices == jnp.arange(len(stages), dtype=jnp.int32)[:, None, None]

    def make_branch(stage: TransformStage[State]) -> Callable[[State, jax.Array], State]:
        def apply_to_queue(state: State, queue: jax.Array) -> State:
            # This inverts the encoding of `priorities` in `run_step`.
            ranks, tile_rows = jnp.divmod(queue[: stage.tile_size], row_count)
            remaining_counts = position_count - ranks
            tile_rows = jnp.where(remaining_counts > 0, tile_rows, row_count)
            if reverse:
                positions = remaining_counts - 1
            else:
                positions = lengths.take(tile_rows, mode="clip") - remaining_counts
            return stage.apply(state, Tile(tile_rows, jnp.maximum(positions, 0)))

        return apply_to_queue

    branches = [make_branch(stage) for stage in stages]

    def run_step(carry: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        remaining_counts, state = carry  # The number of stages that each row has yet to run.
        next_positions = remaining_counts - 1 if reverse else lengths - remaining_counts
        offsets = columns - next_positions[:, None]
        is_ready = (is_stage & (offsets == 0)).any(2)
        is_pending = is_stage & (offsets <= 0 if reverse else offsets >= 0)
        ready_counts = jnp.minimum(is_ready.sum(1, jnp.int32), tile_sizes)
        pending_counts = jnp.minimum(is_pending.sum((1, 2), jnp.int32), tile_sizes)
        # Waiting could fill this fraction of a tile. The minimum cost per image goes first.
        unused_fractions = 1 - ready_counts / jnp.maximum(pending_counts, 1)
        costs = weights * unused_fractions / ready_counts - 1e-6 * ready_counts
        stage_index = lax.argmin(jnp.where(ready_counts > 0, costs, jnp.inf), 0, jnp.int32)
        # Rows with more remaining stages go first, and those that are not ready go last.
        ranks = position_count - jnp.where(is_ready[stage_index], remaining_counts, 0)
        priorities = ranks * row_count + rows
        queue = lax.sort(priorities, is_stable=False)
        is_in_tile = priorities <= queue[ready_counts[stage_index] - 1]
        return remaining_counts - is_in_tile, lax.switch(stage_index, branches, state, queue)

    return lax.while_loop(lambda carry: carry[0].any(), run_step, (lengths, state))[1]
