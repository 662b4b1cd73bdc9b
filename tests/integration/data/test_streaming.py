import itertools
import tracemalloc

import numpy as np

from jaxrobust.data import load_dataset
from jaxrobust.data.pipeline import iterate_training_batches
from tests.helpers import write_image_directory

IMAGE_SHAPE = (96, 96, 3)


def measure_peak_bytes(root, image_count):
    """Returns the peak allocation for loading, fingerprinting and one epoch of batches."""
    write_image_directory(root, np.zeros((image_count, *IMAGE_SHAPE), "u1"), [0] * image_count)
    tracemalloc.start()
    try:
        data = load_dataset(root)
        data.compute_fingerprint()
        for _ in itertools.islice(iterate_training_batches(data, 8, 0), image_count // 8):
            pass
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_peak_allocation_is_independent_of_image_count(tmp_path):
    root = write_image_directory(tmp_path / "warmup", np.zeros((1, *IMAGE_SHAPE), "u1"), [0])
    next(iterate_training_batches(load_dataset(root), 1, 0))  # Imports Grain before tracing.
    large_peak = measure_peak_bytes(tmp_path / "large", 640)
    small_peak = measure_peak_bytes(tmp_path / "small", 64)
    assert large_peak - small_peak < 0.25 * (640 - 64) * np.prod(IMAGE_SHAPE)
