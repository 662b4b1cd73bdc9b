"""The occupancy of eight devices' chunks, over 500 images with very unequal sample counts.

usage: python -m benchmarks.occupancy

It counts samples and measures no time, so virtual devices and a linear classifier suffice.
"""

from unittest import mock

import jax
import numpy as np
from jax.tree_util import Partial

from benchmarks.timing import format_target
from jaxrobust import Smoothing, Threat, certify
from jaxrobust.data import load_dataset
from jaxrobust.sampling import forward
from jaxrobust.sampling.forward import ForwardExecutor

# The defaults of a CPU, an accelerator, and one at 224 px, where a chunk has room for few images.
# A larger size needs too many images for virtual devices: see `host_ceiling --chunk_size`.
_CHUNKS = [(64, forward._SMALL_TRANSFER_VALUES), (1024, forward._SMALL_TRANSFER_VALUES), (256, 0)]


def _classify_linear(weights: jax.Array, images: jax.Array) -> jax.Array:
    return images.reshape(len(images), -1) @ weights[:-1] + weights[-1]


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    training_data = load_dataset("digits:train")
    data = load_dataset("digits:test")
    features = np.c_[
        training_data.images.reshape(len(training_data), -1) / 255, np.ones(len(training_data))
    ]
    weights = np.linalg.solve(
        features.T @ features + 100 * np.eye(785), features.T @ np.eye(10)[training_data.labels]
    )
    options = {"key": jax.random.key(0), "smoothing": Smoothing(pixel=0.25, disc=True)}
    call_log, call = [], ForwardExecutor.__call__

    def count_call(self: ForwardExecutor, chunk: forward.ForwardChunk) -> object:
        call_log.append(None)
        return call(self, chunk)

    for threat in (Threat(l2=0.5), Threat(rotation=10)):
        for size, values in _CHUNKS:
            call_log.clear()
            with (
                mock.patch.object(ForwardExecutor, "__call__", count_call),
                mock.patch.object(forward, "_SMALL_TRANSFER_VALUES", values),
            ):
                model = Partial(_classify_linear, np.float32(weights))
                result = certify(model, data.images, threat=threat, chunk_size=size, **options)
            passes = result.forward_passes
            chunk_count = len(call_log) - 2  # Two calls check the model.
            occupancy = passes.sum() / (chunk_count * 8 * size)
            print(
                f"{threat}, {size} a device: {passes.min():,} to {passes.max():,} samples each, "
                f"{chunk_count:,} chunks; "
                + format_target(f"90% full ({occupancy:.1%})", occupancy >= 0.9),
                flush=True,
            )


if __name__ == "__main__":
    main()
