"""The validation and canonical form of threats and paths."""

import numpy as np
import pytest

from jaxrobust import InputError, Threat, saturating_brightness
from jaxrobust.threats.threat import list_shifts


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"linf": 8}, "8/255"),
        ({"linf": -0.5}, "at least 0"),
        ({"linf": float("nan")}, "finite"),
        ({"rotation": -30}, "at least 0"),
        ({"rotation": (10, 30)}, "include the identity"),
        ({"rotation": (30, -30)}, "low to high"),
        ({"rotation": (1, 2, 3)}, "pair"),
        ({"rotation": "30"}, "number"),
        ({"scaling": 4e-16}, "too small"),
        ({"scaling": 30}, "0.3 means 30%"),
        ({"scaling": 1.3}, "0.3 means 30%"),
        ({"brightness": 20}, "0.3 means 30%"),
        ({"rotation": 5, "padding": "black"}, "no effect"),
        ({"path": np.square}, "jaxrobust.Path"),
    ],
)
def test_threat_raises_input_error_for_invalid_field(fields, message):
    with pytest.raises(InputError, match=message):
        Threat(**fields)


def test_threat_is_equal_for_equivalent_ranges():
    assert Threat(scaling=0.3) == Threat(scaling=(-0.3, 0.3)) == Threat(scaling=[0.7, 1.3])
    assert Threat(rotation=np.float32(30)) == Threat(rotation=(-30, 30))


@pytest.mark.parametrize(
    ("threat", "expected"),
    [
        (Threat(rotation=5), "Threat(rotation=5.0)"),
        (Threat(rotation=5, clip=False), "Threat(rotation=5.0, clip=False)"),
        (Threat(blur=2, padding="wrap"), "Threat(blur=2.0, padding='wrap', clip=True)"),
    ],
)
def test_threat_repr_lists_fields_that_have_an_effect(threat, expected):
    assert repr(threat) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"brightness": 0.1}, True),
        ({"contrast": (0.5, 1)}, False),
        ({"rotation": 5}, False),
        ({"path": saturating_brightness(0.1)}, False),
    ],
)
def test_clips_transformation_holds_only_if_pixel_can_leave_unit_range(fields, expected):
    assert Threat(**fields).clips_transformation == expected


def test_list_shifts_includes_shifts_of_irrational_maximum_length():
    shifts = list_shifts(Threat(translation=50**0.5), (32, 32, 1))
    assert [5, 5] in shifts.tolist()
    assert (np.diff(np.hypot(*shifts.T)) >= 0).all()
