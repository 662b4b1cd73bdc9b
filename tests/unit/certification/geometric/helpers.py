"""Float64 checks of the geometric bounds, and synthetic paths for the path test."""

import numpy as np

from jaxrobust.certification.geometric.anchors import make_anchor_intervals
from jaxrobust.certification.geometric.arc_length import Arc, ArcLengthBound
from jaxrobust.certification.geometric.lipschitz import bound_anchor_distances
from jaxrobust.certification.geometric.warps import Piece, Rotation, Scaling, render_sample
from jaxrobust.certification.result import SelectedClass
from tests.reference import oracles
from tests.unit.certification.helpers import make_unclipped_method

WORST_CASE_IMAGES = oracles.make_worst_case_images()
WIDE_WARPS = [Rotation(-20, 100), Scaling(0.35, 2.5)]
# Each is (warp, anchor count, subinterval count).
ANCHOR_SETTINGS = [
    (Rotation(-30, 50), 9, 1),  # A pixel crosses many cells in one interval.
    (Rotation(-8, 8), 200, 50),
    (Scaling(0.4, 1.5), 4, 2),  # An interval contains several jumps.
    (Scaling(0.8, 1), 12, 50),
]
PIXEL_STD = 0.25
BRIGHTNESS_STD = 0.2
SELECTED_CLASS = SelectedClass(1, 0.99)


def render_float32(warp, image, row):
    return render_sample(warp.component, None, False, image, row)


def render_float64(warp, image, parameter, disc=False):
    transform = oracles.rotate_image if isinstance(warp, Rotation) else oracles.scale_image
    warped = transform(image, parameter)
    return warped * oracles.make_disc_mask(image) if disc else warped


def measure_arcs(length_bound, image):
    (wait_for_arcs,) = length_bound.start_batch(image[None])
    return wait_for_arcs()


def measure_chords(warp, image, disc, max_displacement, point_count):
    """Returns the true distances between adjacent points of each piece, and the bounds on them."""
    arcs = measure_arcs(ArcLengthBound(warp, image.shape, disc, max_displacement), image)
    chords = []
    bounds = []
    for arc in arcs:
        if arc.piece.high == arc.piece.low:
            continue
        # A piece's upper end belongs to the next piece.
        parameters = np.linspace(arc.piece.low, arc.piece.high - 1e-9, point_count // len(arcs))
        images = np.stack([render_float64(warp, image, x, disc) for x in parameters])
        chords.extend(np.sqrt(np.square(np.diff(images, axis=0)).sum(axis=(1, 2, 3))))
        bounds.extend(np.diff(np.interp(parameters, arc.parameters, arc.length)))
    return np.array(chords), np.array(bounds)


def assert_length_covers_chords(warp, image, disc, max_displacement, point_count=900):
    chords, bounds = measure_chords(warp, image, disc, max_displacement, point_count)
    assert len(chords) > 800
    assert (chords <= bounds + 1e-13).all(), (chords - bounds).max()


def assert_anchor_bounds_cover_distances(warp, image, anchor_count, subinterval_count):
    intervals = make_anchor_intervals(warp, image.shape, anchor_count)
    assert intervals.low[0] <= warp.low
    assert intervals.high[-1] >= warp.high
    np.testing.assert_array_equal(intervals.low[1:], intervals.high[:-1])
    bounds = bound_anchor_distances(warp, image, intervals, subinterval_count, False)
    for low, high, mask_factor, anchor, bound in zip(*intervals, bounds, strict=True):
        end = high - 1e-9 if mask_factor < 1 else high  # A jump belongs to the piece above it.
        anchor_image = render_float64(warp, image, min(anchor, end))
        for parameter in np.linspace(min(low, end), end, 23):
            distance = np.linalg.norm(render_float64(warp, image, parameter) - anchor_image)
            assert distance <= bound, (parameter, distance, bound)


def make_path_method(alpha=0.001, max_draws=None, shape=(8, 8, 1), **threat_fields):
    noise = {"pixel": PIXEL_STD, "brightness": BRIGHTNESS_STD}
    return make_unclipped_method(
        threat_fields, noise, alpha=alpha, shape=shape, max_draws=max_draws
    )


def make_straight_arc(low, high, mask_factor=1.0):
    """Returns an arc that moves by just under PIXEL_STD for each unit of the parameter."""
    length = (high - low) * PIXEL_STD * (1 - 1e-9)
    return Arc(Piece(low, high, mask_factor), np.array([low, high], float), np.array([0, length]))


def make_single_image_job(method, arcs):
    """Returns `method.test_paths` of one image as a plain job."""
    job = method.test_paths([arcs], [0], [SELECTED_CLASS])
    votes = None
    while True:
        try:
            requests = job.send(votes)
        except StopIteration as finished:
            return finished.value[0]
        votes = {0: (yield requests[0])}
