"""The steps that a barrage really takes for a batch, found by running its scheduler on a CPU."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust import Barrage
from jaxrobust.defenses.barrage.by_schedule import make_stages
from jaxrobust.defenses.barrage.scheduling import run_schedule
from jaxrobust.defenses.barrage.stages import ChainSpec
from jaxrobust.transforms import tv_denoising
from tests.reference.photographs import load_photographs


class Step(NamedTuple):
    """One transform on one tile. `parameters` has a row for each image that is not padding."""

    branch: int
    name: str
    parameters: dict[str, np.ndarray]


def record_steps(image_count: int, shape: tuple[int, int, int]) -> list[list[Step]]:
    """Returns the steps of `Barrage(5)`'s forward pass, and those of its backward pass."""
    barrage = Barrage(5)
    keys = jax.random.split(jax.random.key(0), image_count)
    transforms = barrage.members(shape[2])
    choices = np.asarray(barrage.chains(keys, shape[2]))

    def record_tile(_, state, tile):
        step, table = state
        return step + 1, table.at[tile.rows, tile.positions].set(step, mode="drop")

    @functools.cache
    def sample_parameters(branch: int) -> dict[str, np.ndarray]:
        """Returns the parameters of the branch's transform for every image, as if each had it."""
        transform = transforms[branch]
        positions = (choices == branch).argmax(1)
        if transform.group not in ("denoise", "resize"):
            return {}  # No trip count depends on them.
        sample = jax.vmap(lambda *x: transform.parameters(jax.random.fold_in(*x), shape))
        parameters = jax.device_get(sample(keys, 1 + positions))
        if transform.name == "total_variation":
            parameters["iterations"] = np.zeros(image_count, int)
            for row in np.flatnonzero((choices == branch).any(1)):
                settings = parameters["weight"][row], parameters["per_channel"][row]
                image = load_photographs(shape)[row % 4]
                parameters["iterations"][row] = _count_iterations(image, *settings)
        return parameters

    stages = make_stages(ChainSpec(transforms, "device", False, None), record_tile, image_count)
    passes = []
    for reverse in (False, True):
        start = jnp.int32(0), jnp.full(choices.shape, -1)
        step_count, table = jax.device_get(
            run_schedule(stages, jnp.asarray(choices), start, reverse)
        )
        passes.append([])
        for step in range(step_count):
            branch = choices[table == step][0]
            rows = (table == step).any(1)
            parameters = {name: x[rows] for name, x in sample_parameters(branch).items()}
            passes[-1].append(Step(branch, transforms[branch].name, parameters))
    return passes


@jax.jit
def _count_iterations(image: jax.Array, weight: jax.Array, per_channel: jax.Array) -> jax.Array:
    return 1 + tv_denoising.count_updates(image, weight, per_channel).max()
