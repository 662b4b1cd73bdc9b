import warnings

import jax
import numpy as np
import pytest

from jaxrobust.sampling.gradient import GradientExecutor, GradientLayout, split_evenly

IMAGES = np.arange(11, dtype=np.float32).reshape(-1, 1, 1, 1)


def compute_logits(images):
    return images.reshape(len(images), 1) * np.float32([1, -1])


def make_executor(chunk_size):
    return GradientExecutor(compute_logits, None, None, IMAGES.shape, chunk_size)


@pytest.mark.parametrize(
    ("image_count", "sample_count", "expected"),
    [
        (1, 1000, (1, 8, 1)),
        (1, 16, (1, 8, 1)),
        (2, 16, (2, 4, 1)),
        (99, 10, (8, 1, 2)),
        (99, 40, (4, 2, 1)),
        (40, 1, (8, 1, 8)),
        (184, 1, (8, 1, 12)),
    ],
)
def test_layout_fills_eight_devices_with_images_or_samples(image_count, sample_count, expected):
    assert GradientLayout.from_counts(image_count, sample_count, 20, device_count=8) == expected


def test_layout_is_equal_for_similar_small_batches():
    assert len({GradientLayout.from_counts(count, 1, 64, 1) for count in range(17, 33)}) == 1


def test_layouts_of_large_batches_are_few_and_have_little_padding():
    sizes = {x: GradientLayout.from_counts(x, 1, 1000, 1).block_size for x in range(501, 1001)}
    assert len(set(sizes.values())) < 20
    assert all(count <= size <= min(1.07 * count, 1000) for count, size in sizes.items())


@pytest.mark.parametrize(
    ("count", "max_size", "expected"), [(7, 7, (1, 7)), (7, 3, (7, 1)), (41, 20, (3, 14))]
)
def test_split_evenly_limits_padding(count, max_size, expected):
    assert split_evenly(count, max_size) == expected


def test_map_blocks_returns_rows_in_order_without_padding():
    images, indices = make_executor(2).map_blocks(lambda x: (x.batch, x.indices), IMAGES, 1)
    np.testing.assert_array_equal(images, IMAGES)
    np.testing.assert_array_equal(indices, np.arange(11))


def test_map_blocks_keeps_smaller_chunk_after_out_of_memory_error():
    def copy_small_block(block):
        if block.context.chunk_size > 3:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return block.batch

    executor = make_executor(20)
    with pytest.warns(UserWarning, match="out of memory"):
        np.testing.assert_array_equal(executor.map_blocks(copy_small_block, IMAGES, 4), IMAGES)
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(executor.map_blocks(copy_small_block, IMAGES, 4), IMAGES)
