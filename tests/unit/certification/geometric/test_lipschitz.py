import pytest

from tests.unit.certification.geometric.helpers import (
    ANCHOR_SETTINGS,
    WORST_CASE_IMAGES,
    assert_anchor_bounds_cover_distances,
)

pytestmark = pytest.mark.numerical


@pytest.mark.parametrize(("warp", "anchor_count", "subinterval_count"), ANCHOR_SETTINGS, ids=str)
def test_anchor_bounds_cover_sampled_distances(warp, anchor_count, subinterval_count):
    image = WORST_CASE_IMAGES["pixel"]
    assert_anchor_bounds_cover_distances(warp, image, anchor_count, subinterval_count)
