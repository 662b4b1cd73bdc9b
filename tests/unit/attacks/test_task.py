import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.attacks import AttackStream
from tests.unit.attacks.nonlinear_problem import derive_defense_keys, make_task


def test_keys_are_distinct_across_images_steps_samples_and_streams():
    task = make_task()
    keys = [derive_defense_keys(task, 4, step).ravel() for step in range(3)]
    keys += [task.stream(stream, step) for stream in AttackStream for step in range(3)]
    key_data = jax.random.key_data(jnp.concatenate(keys))
    assert len(np.unique(key_data, axis=0)) == len(key_data)
