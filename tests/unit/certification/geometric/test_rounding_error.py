import functools

import jax
import numpy as np
import pytest

from jaxrobust.certification.geometric.rounding_error import bound_rendering_error
from jaxrobust.certification.geometric.warps import Rotation, Scaling
from tests.unit.certification.geometric.helpers import render_float32, render_float64

pytestmark = pytest.mark.numerical


@pytest.mark.parametrize("warp", [Rotation(-360, 360), Scaling(0.1, 3)], ids=repr)
@pytest.mark.parametrize("shape", [(9, 14, 3), (28, 28, 1), (224, 224, 1)], ids=str)
def test_rendering_error_is_within_half_of_bound(warp, shape, rng):
    render = jax.jit(functools.partial(render_float32, warp))
    pieces = warp.list_pieces(shape)
    for image in np.float32([np.indices(shape).sum(0) % 2, rng.random(shape), np.ones(shape)]):
        for piece in (pieces[index] for index in rng.integers(len(pieces), size=6)):
            # At the ends, float32 cannot distinguish the parameters above and below a jump.
            for parameter in (piece.low, rng.uniform(piece.low, piece.high), piece.high - 1e-10):
                actual = render(image, np.float32([parameter, piece.mask_factor, 0.3]))
                error = np.linalg.norm(actual - render_float64(warp, image, parameter) - 0.3)
                assert error <= bound_rendering_error(warp, image) / 2
