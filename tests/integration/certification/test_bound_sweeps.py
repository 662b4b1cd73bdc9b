"""The cases of the unit soundness tests that need additional compilations."""

import numpy as np
import pytest

from jaxrobust import FoldedGaussian, Laplace, Uniform
from jaxrobust.certification.geometric.warps import Rotation, Scaling
from tests.unit.certification.geometric.helpers import (
    ANCHOR_SETTINGS,
    WIDE_WARPS,
    WORST_CASE_IMAGES,
    assert_anchor_bounds_cover_distances,
    assert_length_covers_chords,
)
from tests.unit.certification.resolvable.helpers import assert_worst_case_is_rarely_certified

pytestmark = pytest.mark.numerical


@pytest.mark.parametrize("name", WORST_CASE_IMAGES)
@pytest.mark.parametrize("warp", WIDE_WARPS, ids=repr)
@pytest.mark.parametrize(("disc", "max_displacement"), [(False, 0.8), (False, None), (True, 0.3)])
def test_length_covers_sampled_distances(name, warp, disc, max_displacement):
    assert_length_covers_chords(warp, WORST_CASE_IMAGES[name], disc, max_displacement)


@pytest.mark.parametrize("seed", range(8))
def test_length_covers_sampled_distances_for_random_shape_and_range(seed):
    rng = np.random.default_rng(seed)
    image = np.float32(rng.random((*rng.integers(2, 10, 2), rng.choice([1, 3]))) ** 4)
    if seed % 2:
        warp = Rotation(-rng.uniform(0, 360), rng.uniform(0, 360))
    else:
        warp = Scaling(rng.uniform(0.02, 1), rng.uniform(1, 30))
    assert_length_covers_chords(warp, image, seed > 5, rng.uniform(0.05, 0.8), point_count=2000)


@pytest.mark.parametrize("name", ["noise", "checkerboard", "wide"])
@pytest.mark.parametrize(("warp", "anchor_count", "subinterval_count"), ANCHOR_SETTINGS, ids=str)
def test_anchor_bounds_cover_sampled_distances(name, warp, anchor_count, subinterval_count):
    image = WORST_CASE_IMAGES[name]
    assert_anchor_bounds_cover_distances(warp, image, anchor_count, subinterval_count)


@pytest.mark.parametrize(
    ("threat_fields", "smoothing_fields"),
    [
        ({"blur": 3, "padding": "wrap"}, {"blur": 2, "translation": 1}),
        ({"blur": 3, "padding": "wrap"}, {"blur": Uniform(10), "translation": 1}),
        ({"blur": 3, "padding": "wrap"}, {"blur": FoldedGaussian(4), "translation": 1}),
        ({"translation": 3}, {"translation": 3}),
        ({"brightness": 0.3}, {"brightness": 0.3}),
        ({"brightness": 0.3}, {"brightness": Laplace(0.3)}),
        ({"contrast": (0, 0.4)}, {"contrast": Uniform(1)}),
        ({"contrast": (0, 0.3), "brightness": 0.3}, {"contrast": 0.4, "brightness": 0.4}),
    ],
    ids=str,
)
def test_certify_keeps_false_certificate_rate_within_alpha_for_resolvable_threat(
    threat_fields, smoothing_fields, key, rng
):
    assert_worst_case_is_rarely_certified(threat_fields, smoothing_fields, key, rng)
