"""`jaxrobust.attack` in pixel space, against the closed form of a linear classifier."""

import numpy as np
import pytest

from jaxrobust import InputError, Threat
from tests.unit.attacks.linear_problem import (
    IMAGES,
    IS_ROBUST,
    LABELS,
    LINF,
    MODEL,
    WEIGHTS,
    assert_within_budget,
    compute_optimal_images,
    run_attack,
)

pytestmark = pytest.mark.filterwarnings("ignore:The loss of .* was still rising")


@pytest.fixture(scope="module")
def default_result():
    return run_attack()


@pytest.fixture(scope="module")
def targeted_result():
    return run_attack(targets="random", attacks="pgd", ids=range(40))


def test_default_attack_returns_exact_robust_accuracy(default_result):
    assert 0.2 < IS_ROBUST.mean() < 0.8
    assert default_result.top1.tolist() == IS_ROBUST.tolist()
    assert default_result.success.tolist() == (~IS_ROBUST).tolist()
    assert default_result.targets is None


def test_default_attack_returns_optimal_images(default_result):
    np.testing.assert_allclose(default_result.images, compute_optimal_images(LINF), atol=1e-6)
    assert_within_budget(default_result.images, LINF)


def test_result_table_shows_accuracy_and_checks(default_result):
    *_, best_row, follow_up, checks = str(default_result).splitlines()
    assert f"{IS_ROBUST.mean():.1%}" in best_row
    assert follow_up.startswith(f"multi_targeted also ran on {IS_ROBUST.sum()} of the images")
    assert checks == "No check failed."


def test_attack_clips_optimum_to_pixel_range():
    images = (IMAGES > 0.5).astype(np.uint8) * 255
    result = run_attack(images=images, labels=np.zeros(40), attacks="pgd")
    expected = (images / 255 - 0.03 * np.sign(WEIGHTS)).clip(0, 1)
    np.testing.assert_allclose(result.images, expected, atol=1e-6)


def test_attack_returns_clean_images_for_zero_budget():
    result = run_attack(threat=Threat(linf=0), attacks="pgd")
    np.testing.assert_array_equal(result.images, IMAGES)
    assert result.top1.all()


def test_random_targets_are_incorrect_classes(targeted_result):
    assert (targeted_result.targets != LABELS).all()


def test_random_targets_depend_on_ids_not_on_order(targeted_result):
    subset = {"images": IMAGES[:0:-1], "labels": LABELS[:0:-1], "ids": range(39, 0, -1)}
    result = run_attack(targets="random", attacks="pgd", **subset)
    assert result.targets.tolist() == targeted_result.targets[:0:-1].tolist()


def test_targeted_attack_succeeds_only_with_target_class(targeted_result):
    is_reachable = (targeted_result.targets < 2) & ~IS_ROBUST
    assert targeted_result.success.tolist() == is_reachable.tolist()
    assert "target hit" in str(targeted_result)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": IMAGES * 255}, "by 255"),
        ({"images": IMAGES.transpose(0, 3, 1, 2)}, "NHWC"),
        ({"labels": LABELS + 2}, "3 classes"),
        ({"labels": LABELS[1:]}, "39"),
        ({"targets": LABELS}, "targets must differ from labels"),
        ({"targets": "least"}, "one of random"),
        ({"model": lambda x: MODEL(x - x.mean(0))}, "inference mode"),
    ],
)
def test_attack_raises_input_error_for_invalid_data(arguments, message):
    with pytest.raises(InputError, match=message):
        run_attack(**arguments)
