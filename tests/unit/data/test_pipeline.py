import itertools

import numpy as np
import pytest

from jaxrobust.data import load_dataset
from jaxrobust.data.pipeline import iterate_training_batches
from tests.helpers import write_image_directory


@pytest.fixture(scope="module")
def ramp_data(tmp_path_factory):
    """Six images whose first two channels are proportional to the row and the column index."""
    image = np.uint8(np.stack([*np.indices((128, 128)) * 2, np.zeros((128, 128))], -1))
    root = write_image_directory(tmp_path_factory.mktemp("ramps"), [image] * 6, [0, 1] * 3)
    return load_dataset(root, size=32)


@pytest.fixture(scope="module")
def batches(ramp_data):
    return list(itertools.islice(iterate_training_batches(ramp_data, 4, 0, crop=True), 30))


def test_random_crops_differ_for_every_image_and_epoch(batches):
    assert len({image.tobytes() for batch in batches for image in batch.images}) == 120


def test_random_crops_cover_range_of_areas_with_bounded_aspect_ratio(batches):
    images = np.concatenate([batch.images for batch in batches])
    heights, widths = np.ptp(images, (1, 2)).T[:2]
    areas = heights * widths
    assert 0.06 < areas.min() < 0.15 < 0.8 < areas.max()
    assert np.abs(np.log(heights / widths)).max() < np.log(4 / 3) + 0.05


def test_resumed_local_slice_equals_rows_of_uninterrupted_batch(ramp_data, batches):
    resumed = iterate_training_batches(ramp_data, 4, 0, 7, local_slice=slice(2, 4), crop=True)
    for actual, expected in zip(next(resumed), batches[7], strict=True):
        np.testing.assert_array_equal(actual, expected[2:])
