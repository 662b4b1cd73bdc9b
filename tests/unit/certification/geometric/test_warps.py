import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust import Path, Smoothing, Threat
from jaxrobust.certification.geometric.warps import Scaling
from jaxrobust.certification.registry import make_method


def test_scaling_is_split_at_jumps_of_both_axes():
    pieces = Scaling(0.45, 1.2).list_pieces((5, 11, 1))
    assert [piece.low for piece in pieces] == [0.45, 0.5, 0.6, 0.8, 1]


def test_scaling_has_single_point_piece_when_range_ends_at_jump():
    pieces = Scaling(0.6, 1).list_pieces((5, 11, 1))
    assert [(piece.low, piece.high) for piece in pieces] == [(0.6, 0.8), (0.8, 1), (1, 1)]


def test_render_uses_highest_matmul_precision_for_custom_path():
    path = Path(lambda image, t: image @ (t * jnp.eye(3)), lambda image, *_: image, 0.5, 1.5, 1)
    image = np.ones((4, 4, 3), np.float32)
    problem = make_method(Threat(path=path), Smoothing(pixel=1), 0.001, image.shape).problem
    program = jax.jit(problem.render).lower(image, np.ones(3, np.float32)).as_text()
    assert "[HIGHEST, HIGHEST]" in program
