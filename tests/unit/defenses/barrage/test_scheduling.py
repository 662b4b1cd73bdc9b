"""The order and completeness of the accelerator's schedule of transforms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrobust.defenses.barrage.scheduling import TransformStage, run_schedule

pytestmark = pytest.mark.numerical

ROW_COUNT = 23
TILE_SIZES = (1, 3, 7, ROW_COUNT, 2)
STAGE_COUNT = len(TILE_SIZES)


@jax.jit(static_argnums=1)
def record_visits(chains, reverse):
    """Returns each row's visits in order, as 10 · stage + position, followed by -1."""

    def record_tile(stage_index, state, tile):
        visits, counts = state
        entries = 10 * stage_index + tile.positions
        visits = visits.at[tile.rows, counts[tile.rows]].set(entries, mode="drop")
        return visits, counts.at[tile.rows].add(1, mode="drop")

    stages = [
        TransformStage(functools.partial(record_tile, index), tile_size, is_expensive=index == 2)
        for index, tile_size in enumerate(TILE_SIZES)
    ]
    initial_state = jnp.full((ROW_COUNT, STAGE_COUNT + 1), -1), jnp.zeros(ROW_COUNT, int)
    return run_schedule(stages, chains, initial_state, reverse)[0]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("kind", ["random", "equal", "empty"])
def test_run_schedule_visits_each_chain_once_in_order(kind, reverse, rng):
    for _ in range(20):
        chains = rng.permuted(np.tile(np.arange(STAGE_COUNT), (ROW_COUNT, 1)), axis=1)
        lengths = rng.integers(0, 1 if kind == "empty" else STAGE_COUNT + 1, (ROW_COUNT, 1))
        chains = np.where(np.arange(STAGE_COUNT) < lengths, chains, -1)
        if kind == "equal":  # Every tile but one overflows.
            chains[:] = chains[lengths.argmax()]
        for chain, visits in zip(chains, np.asarray(record_visits(chains, reverse)), strict=True):
            expected = [10 * stage + position for position, stage in enumerate(chain) if stage >= 0]
            assert visits[visits >= 0].tolist() == (expected[::-1] if reverse else expected)
