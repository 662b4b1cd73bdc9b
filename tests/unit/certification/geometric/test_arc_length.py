"""The length bound, against float64 renderings."""

import numpy as np
import pytest

from jaxrobust.certification.geometric.arc_length import ArcLengthBound
from jaxrobust.certification.geometric.warps import Rotation, Scaling
from tests.reference import oracles
from tests.unit.certification.geometric.helpers import (
    WIDE_WARPS,
    WORST_CASE_IMAGES,
    assert_length_covers_chords,
    measure_arcs,
    measure_chords,
)

pytestmark = pytest.mark.numerical


@pytest.mark.parametrize("warp", WIDE_WARPS, ids=repr)
@pytest.mark.parametrize(
    ("name", "disc", "max_displacement"),
    [
        ("pixel", False, 0.8),
        ("pixel", False, None),
        ("corner", False, 0.8),
        ("corner", False, None),
        ("wide", True, 0.3),
    ],
)
def test_length_covers_sampled_distances(name, disc, max_displacement, warp):
    assert_length_covers_chords(warp, WORST_CASE_IMAGES[name], disc, max_displacement)


@pytest.mark.parametrize("warp", [Rotation(-50, 50), Scaling(0.7, 1.3)], ids=repr)
def test_length_is_within_five_percent_for_digit(warp):
    chords, bounds = measure_chords(warp, oracles.load_digit(), False, None, 2000)
    assert chords.sum() <= bounds.sum() < 1.05 * chords.sum()


def test_length_raises_floating_point_error_for_infinite_pixel():
    image = WORST_CASE_IMAGES["pixel"].copy()
    image[5, 5] = np.inf
    with pytest.raises(FloatingPointError):
        measure_arcs(ArcLengthBound(Rotation(-5, 5), image.shape, False), image)


def test_length_is_bit_identical_in_any_batch(rng):
    length_bound = ArcLengthBound(Scaling(0.7, 1.2), (6, 7, 1), False)
    images = np.float32(rng.random((length_bound.batch_size, 6, 7, 1)))
    for image, wait_for_arcs in zip(images, length_bound.start_batch(images), strict=True):
        for arc, expected in zip(wait_for_arcs(), measure_arcs(length_bound, image), strict=True):
            np.testing.assert_array_equal(arc.length, expected.length)
