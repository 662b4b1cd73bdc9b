"""What reading data costs a training run, in time and in memory.

usage: python -m benchmarks.streaming CONFIG DATA STEPS [FIELD=VALUE ...]

It starts from random weights, and prints the process's peak memory, so run it once for each size.
"""

import ast
import resource
import sys
import time

import jax

from benchmarks.timing import format_target
from jaxrobust.configs import get_config
from jaxrobust.data.pipeline import can_crop, iterate_training_batches
from jaxrobust.experiments.config import parse_config
from jaxrobust.experiments.datasets import load_training_data
from jaxrobust.experiments.training import make_classifier_trainer
from jaxrobust.runtime import sharding


def main(name: str, source: str, step_count: str, *overrides: str) -> None:
    config = get_config(name)
    steps = int(step_count)
    mesh = sharding.make_local_mesh()
    fields = (override.partition("=") for override in overrides)
    config.update_from_flattened_dict({field: ast.literal_eval(x) for field, _, x in fields})
    config.data.update(train=source, holdout=0)
    data = load_training_data(parse_config(config))
    data.compute_fingerprint()
    trainer = make_classifier_trainer(parse_config(config), data)
    update = trainer.make_step(mesh)
    state = jax.jit(trainer.init_state)()
    batches = iterate_training_batches(data, trainer.batch_size, 0, crop=can_crop(data))
    state, previous = jax.block_until_ready(update(state, next(batches)))
    for _ in range(20):  # Consumes the batches that were prefetched during compilation.
        next(batches)

    wait_seconds = 0.0
    start = time.perf_counter()
    for _ in range(steps):
        request_time = time.perf_counter()
        batch = next(batches)
        wait_seconds += time.perf_counter() - request_time
        state, metrics = update(state, batch)
        float(previous["loss"])  # Waits for the previous step, as the training loop does.
        previous = metrics
    jax.block_until_ready(state)
    total_seconds = time.perf_counter() - start
    start = time.process_time()
    for _ in range(steps):
        next(batches)
    decode_seconds = time.process_time() - start

    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{len(data):,} images; {total_seconds / steps:.3f} s a step; "
        f"peak memory {peak_mib:,.0f} MiB"
    )
    print(
        f"Waiting: {wait_seconds / total_seconds:.2%} of the time. "
        f"Decoding: {decode_seconds / total_seconds:.1%} of a core."
    )
    print(format_target("reading takes under 5% of a step", wait_seconds < 0.05 * total_seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
