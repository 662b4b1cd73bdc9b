"""Comparisons with outputs of the TSS authors' code, in the directory that TSS_REFERENCE names."""

import json
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import special

from jaxrobust import FoldedGaussian, Laplace, Uniform, transforms
from jaxrobust.certification.geometric.anchors import make_anchor_intervals
from jaxrobust.certification.geometric.lipschitz import bound_anchor_distances
from jaxrobust.certification.geometric.warps import Rotation, Scaling
from jaxrobust.certification.resolvable import bounds, contrast_bound
from jaxrobust.sampling.statistics import compute_lower_bound
from tests.reference import oracles
from tests.unit.certification.helpers import make_unclipped_method
from tests.unit.certification.resolvable.helpers import make_unclipped_problem

pytestmark = [
    pytest.mark.numerical,
    pytest.mark.skipif(not os.environ.get("TSS_REFERENCE"), reason="TSS_REFERENCE is not set"),
]

REFERENCE_DIRECTORY = Path(os.environ.get("TSS_REFERENCE", ""))


@pytest.fixture(scope="module")
def arrays():
    with np.load(REFERENCE_DIRECTORY / "tss-oracle.npz") as file:
        return dict(file)


@pytest.fixture(scope="module")
def radii():
    return json.loads((REFERENCE_DIRECTORY / "tss-radii.json").read_text())


def select_cases(radii, *kinds):
    cases = [case for case in radii["radii"] if case["kind"] in kinds]
    assert cases
    return cases


@pytest.mark.parametrize("name", ["rgb32", "grey28", "odd15"])
def test_rotate_matches_reference(arrays, name):
    image = arrays[f"image_{name}"]
    actual = [transforms.rotate(image, angle, disc=True) for angle in arrays["rotation_degrees"]]
    np.testing.assert_allclose(actual, arrays[f"rotation_{name}"], atol=1e-5, rtol=0)
    assert (transforms.disc_mask(image.shape).squeeze() == arrays[f"mask_{name}"].squeeze()).all()


@pytest.mark.parametrize("name", ["rgb32", "grey28", "odd15", "rect"])
def test_scale_matches_reference(arrays, name):
    actual = [transforms.scale(arrays[f"image_{name}"], x) for x in arrays["scaling_factors"]]
    np.testing.assert_allclose(actual, arrays[f"scaling_{name}"], atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["rgb32", "grey28"])
def test_anchor_bound_is_sound_and_as_tight_as_reference(arrays, name):
    image = arrays[f"image_{name}"]
    cases = [(Rotation(-a, a), n, r, *rest) for n, r, a, *rest in arrays[f"bound_rotation_{name}"]]
    cases += [(Scaling(low, high), *rest) for low, high, *rest in arrays[f"bound_scaling_{name}"]]
    for warp, anchor_count, subinterval_count, reference_bound, sampled_distance in cases:
        intervals = make_anchor_intervals(warp, image.shape, int(anchor_count))
        disc = isinstance(warp, Rotation)
        actual = bound_anchor_distances(warp, image, intervals, int(subinterval_count), disc)
        # This bound also counts the black cells beside the edge, which matters at a factor of 1.
        assert sampled_distance <= actual.max() <= 1.2 * reference_bound


@pytest.mark.parametrize("name", ["rgb32", "grey28", "odd15", "rect"])
def test_resolvable_transforms_match_reference(arrays, name):
    image = arrays[f"image_{name}"]
    for padding in ("wrap", "black"):
        actual = [transforms.translate(image, x, wrap=padding == "wrap") for x in arrays["shifts"]]
        np.testing.assert_array_equal(actual, arrays[f"{padding}_{name}"])
    actual = [transforms.relight(image, b, np.exp(k)) for k, b in arrays["bc_params"]]
    np.testing.assert_allclose(actual, arrays[f"bc_{name}"], atol=1e-5, rtol=0)
    apply_blur = jax.jit(transforms.spectral_blur)
    for variance, expected in zip(arrays["blur_a"], arrays[f"blur_{name}"], strict=True):
        if variance >= 1:
            np.testing.assert_allclose(apply_blur(image, variance), expected, atol=1e-3, rtol=0)


def test_radius_matches_reference_for_one_component(radii):
    # For each kind of noise: its constructor, and the (component, smoothing field) pairs to test.
    settings = {
        "exponential": (float, [("blur", "blur")]),
        "uniform": (Uniform, [("blur", "blur")]),
        "folded_gaussian": (FoldedGaussian, [("blur", "blur")]),
        "gaussian": (float, [("l2", "pixel"), ("translation", "translation")]),
        "laplace": (Laplace, [("brightness", "brightness")]),
    }
    cases = select_cases(radii, *settings)
    assert len(cases) == 10
    for case in cases:
        (scale,) = case["params"].values()
        make_distribution, pairs = settings[case["kind"]]
        for component, noise in pairs:
            problem = make_unclipped_problem({component: 1}, {noise: make_distribution(scale)})
            actual = [problem.compute_radius(1 - rate) for rate in radii["pA"]]
            np.testing.assert_allclose(actual, case["radius"], rtol=2e-6)


def test_radius_covers_reference_and_matches_oracle_with_contrast(radii):
    for case in select_cases(radii, "brightness_contrast"):
        sigma_k, sigma_b, contrast = case["params"].values()
        problem = make_unclipped_problem(
            {"contrast": contrast, "brightness": 1}, {"contrast": sigma_k, "brightness": sigma_b}
        )
        log_factors = np.log1p([-contrast, contrast])
        for rate, reference_radius in zip(radii["pA"], case["radius"], strict=True):
            radius = problem.compute_radius(1 - rate)
            if not contrast:
                assert radius == pytest.approx(reference_radius, rel=2e-6)
                continue
            assert radius >= reference_radius
            if reference_radius:
                attacks = contrast_bound.ContrastAttacks(
                    *log_factors, reference_radius / sigma_b, 1 / sigma_k, 0
                )
                assert contrast_bound.compute_two_step_bound(attacks) == pytest.approx(1 - rate)
            if radius:
                tolerance_at_radius, tolerance_beyond_radius = (
                    min(
                        oracles.compute_min_probability_after_relighting(k, b, sigma_k, sigma_b)
                        for k in log_factors
                    )
                    for b in (radius, 1.05 * radius + 0.02 * sigma_b)
                )
                assert tolerance_beyond_radius < 1 - rate <= tolerance_at_radius


def compute_composition_decisions(radii):
    """Returns whether each composition of four components is certified at each vote rate."""
    decisions = []
    for parameters in (case["params"] for case in radii["composition"]):
        threat_fields = {name: parameters[name] for name in ("blur", "contrast", "brightness")}
        threat_fields["translation"] = parameters["shift"]
        smoothing_fields = {
            "blur": parameters["blur_mean"],
            "contrast": parameters["sigma_k"],
            "brightness": parameters["sigma_b"],
            "translation": parameters["sigma_t"],
        }
        tolerance = make_unclipped_problem(threat_fields, smoothing_fields).compute_tolerance()
        decisions.append(1 - np.array(radii["pA"]) < tolerance)
    return np.array(decisions)


def test_composition_is_certified_whenever_reference_is(radii):
    expected = [case["certified"] for case in radii["composition"]]
    assert (compute_composition_decisions(radii) >= expected).all()


def test_composition_matches_reference_without_joint_bound(radii, monkeypatch):
    monkeypatch.setattr(contrast_bound, "compute_joint_bound", lambda _: 0.0)
    monkeypatch.setattr(bounds, "_compute_tolerance", bounds._compute_tolerance.__wrapped__)
    expected = [case["certified"] for case in radii["composition"]]
    np.testing.assert_array_equal(compute_composition_decisions(radii), expected)


def test_clopper_pearson_bound_matches_reference(radii):
    for case in radii["clopper_pearson"]:
        actual = compute_lower_bound(case["k"], case["n"], case["alpha"])
        assert actual == pytest.approx(case["lower"])


def test_bound_shift_matches_reference_for_pixel_and_brightness_noise(radii):
    for case in select_cases(radii, "noise_brightness"):
        parameters = case["params"]
        brightness = parameters["brightness"]
        problem = make_unclipped_method(
            {"rotation": 1, "brightness": brightness},
            {"pixel": parameters["sigma"], "brightness": parameters["sigma_b"]},
        ).problem
        for rate, radius in zip(radii["pA"], case["radius"], strict=True):
            if radius > 0:
                actual = problem.bound_shift(radius, brightness)
                assert actual == pytest.approx(special.ndtri(rate), rel=1e-5)
