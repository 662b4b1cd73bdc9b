import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

from jaxrobust import Threat
from jaxrobust.attacks import Ball
from jaxrobust.attacks.constraints import ParameterBox, UnclippedBall, enforce_budget

CENTRES = np.full((3, 2, 4, 1), 0.5, np.float32)
CONSTRAINTS = {
    "linf": Ball(CENTRES, 0.1, "linf"),
    "l2": Ball(CENTRES, 0.1, "l2"),
    "unclipped": UnclippedBall(3.0, CENTRES.shape[1:]),
    "box": ParameterBox(np.float32([-30, 0.9]), np.float32([10, 1.1])),
}


@pytest.mark.parametrize("constraint", CONSTRAINTS.values(), ids=CONSTRAINTS)
def test_constraint_samples_distinct_feasible_points(constraint, key):
    @jax.jit
    def sample_and_project(key):
        points = constraint.sample(jax.random.split(key, 3))
        return points, constraint.project(points)

    points, projected = sample_and_project(key)
    np.testing.assert_allclose(projected, points, atol=1e-6)
    assert len(np.unique(points, axis=0)) == 3


def test_unclipped_ball_projects_to_radius_beyond_pixel_range():
    projected = jax.jit(CONSTRAINTS["unclipped"].project)(-10 * CENTRES)
    np.testing.assert_allclose(projected, -3 / np.sqrt(8), rtol=2e-4)
    assert np.linalg.norm(np.float64(projected[0])) <= 3


def test_parameter_box_direction_scales_sign_by_axis_width():
    direction = CONSTRAINTS["box"].direction(np.float32([[-1e-9, 5], [0, -2]]))
    np.testing.assert_allclose(direction, [[-40, 0.2], [0, -0.2]], rtol=1e-6)


@pytest.mark.numerical
@pytest.mark.parametrize(
    "threat", [Threat(linf=8 / 255), Threat(l2=0.5), Threat(l2=1e-7), Threat()]
)
def test_ball_projection_is_within_budget_in_exact_arithmetic(threat, rng):
    images = rng.random((4, 224, 224, 3), np.float32).round(1) ** 3
    ball = Ball.around(images, threat)
    projected = np.asarray(jax.jit(Ball.project)(ball, images + rng.normal(size=images.shape)))
    perturbations = (projected.astype(float) - images).reshape(4, -1)
    distances = np.linalg.norm(perturbations, 2 if threat.l2 else np.inf, axis=1)
    budget = threat.l2 or threat.linf
    assert (distances <= budget + (6e-8 if threat.linf else 0)).all()
    assert (distances >= 0.999 * budget - 1e-4).all()
    assert projected.min() >= 0
    assert projected.max() <= 1
    np.testing.assert_array_equal(enforce_budget(ball, projected), projected)


def test_l2_projection_returns_nearest_point_in_ball_and_pixel_range(rng):
    centre = rng.random(8).round(1) ** 4
    point = centre + rng.normal(size=8)
    in_ball = {"type": "ineq", "fun": lambda x: 0.25 - np.square(x - centre).sum()}
    options = {"bounds": [(0, 1)] * 8, "constraints": in_ball, "tol": 1e-12}
    expected = optimize.minimize(lambda x: np.square(x - point).sum(), centre, **options).x
    ball = Ball.around(centre.reshape(1, 2, 4, 1), Threat(l2=0.5))
    actual = jax.jit(Ball.project)(ball, point.reshape(1, 2, 4, 1))
    np.testing.assert_allclose(actual.ravel(), expected, atol=1e-4)


@pytest.mark.numerical
def test_linf_projection_keeps_two_grey_levels_after_truncation():
    levels = np.arange(250, dtype=np.uint8).reshape(1, -1, 1, 1)
    ball = Ball.around(levels / np.float32(255), Threat(linf=2 / 255))
    projected = np.asarray(ball.project(jnp.ones(levels.shape)))
    assert (np.uint8(255 * projected) == levels + 2).mean() > 0.9


def test_enforce_budget_replaces_only_infeasible_images():
    centres = np.float32([0.5, 0.5, 0.5, 0.95, 0.5]).reshape(-1, 1, 1, 1)
    images = np.float32([0.43, 0.61, np.nan, 1.01, -np.inf]).reshape(centres.shape)
    actual = enforce_budget(Ball(centres, np.float32(0.1)), images)
    assert actual[0] == images[0]
    np.testing.assert_allclose(actual.ravel(), [0.43, 0.6, 0.5, 1, 0.5], atol=1e-7)
