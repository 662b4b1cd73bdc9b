"""Training batches. Each is a function of the seed and the step, so a run resumes at any step."""

import functools
import os
from collections.abc import Generator
from typing import NamedTuple

import jax
import numpy as np

from jaxrobust.data.dataset import Dataset
from jaxrobust.data.decoding import EncodedImages
from jaxrobust.runtime.rng import RngStream, derive_sample_key
from jaxrobust.validation import convert_to_float

_MAX_STEPS = 2**40
_MAX_THREADS = 16


class Batch(NamedTuple):
    """Training examples.

    Attributes:
        images: Shape (B, H, W, C), float32 in [0, 1].
        labels: Shape (B,), int32.
        ids: Shape (B,), int32. With `epochs`, they determine each example's random numbers.
        epochs: Shape (B,), int32. A batch can span several epochs.
    """

    images: np.ndarray | jax.Array
    labels: np.ndarray
    ids: np.ndarray
    epochs: np.ndarray

    def derive_keys(self, key: jax.Array, stream: RngStream) -> jax.Array:
        """Returns (B,) keys, each a function of `key`, `stream` and the example's id and epoch."""
        return jax.vmap(derive_sample_key, (None, None, 0, 0))(key, stream, self.ids, self.epochs)


def can_crop(data: Dataset) -> bool:
    """Returns whether `iterate_training_batches` can take random crops of `data`."""
    return isinstance(data.images, EncodedImages) and data.images.size > 0


def iterate_training_batches(
    data: Dataset,
    batch_size: int,
    seed: int,
    start_step: int = 0,
    *,
    local_slice: slice = slice(None),
    crop: bool = False,
) -> Generator[Batch]:
    """Yields shuffled batches without end. They span epochs, so no image is dropped.

    Args:
        data: The training set. Image files are decoded and prefetched in threads.
        batch_size: The number of examples in a batch, over all processes.
        seed: Determines the order and the crops.
        start_step: The index of the first batch to yield.
        local_slice: The rows of each batch that this process reads and yields.
        crop: Whether image files get a random crop instead of the centre crop. It depends only on
            `seed`, the image's id and the epoch.
    """

    @functools.lru_cache(maxsize=2)
    def get_permutation(epoch: int) -> np.ndarray:
        # NumPy guarantees that RandomState's stream never changes; Generator's and Grain's may.
        return np.random.RandomState([seed, RngStream.SHUFFLE, epoch]).permutation(len(data))

    def make_batch(step: int) -> Batch:
        stream_positions = np.arange(step * batch_size, (step + 1) * batch_size)[local_slice]
        epochs, positions = np.divmod(stream_positions, len(data))
        indices = np.concatenate(
            [get_permutation(epoch)[positions[epochs == epoch]] for epoch in np.unique(epochs)]
        )
        examples = data[indices]
        if isinstance(examples.images, EncodedImages):
            examples = _decode_examples(examples, epochs, seed if crop else None)
        return Batch(
            convert_to_float(examples.images),
            examples.labels.astype(np.int32),
            examples.ids.astype(np.int32),
            epochs.astype(np.int32),
        )

    if not isinstance(data.images, EncodedImages):
        yield from map(make_batch, range(start_step, _MAX_STEPS))
        return
    import grain

    thread_count = min(os.process_cpu_count() or 1, _MAX_THREADS)
    options = grain.ReadOptions(num_threads=thread_count, prefetch_buffer_size=thread_count + 1)
    steps = grain.MapDataset.range(start_step, _MAX_STEPS)
    batches = iter(steps.map(make_batch).to_iter_dataset(options))
    try:
        yield from batches
    finally:
        batches.close()


def _decode_examples(examples: Dataset, epochs: np.ndarray, crop_seed: int | None) -> Dataset:
    """Returns `examples` in memory, with random crops unless `crop_seed` is None."""
    images = []
    labels = []
    for row, index in enumerate(examples.images.indices.tolist()):
        random = None
        if crop_seed is not None:
            seeds = (crop_seed, RngStream.CROP, examples.ids[row], epochs[row])
            random = np.random.RandomState(seeds)
        images.append(examples.images.read_row(index, random))
        labels.append(examples.labels[row])  # TFDS still has this image's record cached.
    return Dataset(np.array(images), np.array(labels), examples.ids)
