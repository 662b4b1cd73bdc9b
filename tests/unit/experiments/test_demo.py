"""The demo's validation. tests/integration/experiments/test_demo.py runs it."""

import pytest

from jaxrobust import InputError
from jaxrobust.experiments.demo import demo
from tests.helpers import make_small_config


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"threat__scaling": 0.1}, "no certificate"),
        ({"threat__rotation": 0, "threat__l2": 0.1}, "plots threat.rotation or threat.scaling"),
        ({"smoothing__blur": "cauchy:3"}, "a number or exponential:NUMBER or uniform:NUMBER"),
        ({"attack__names": "pdg"}, "must be one of"),
    ],
)
def test_demo_raises_before_training_for_invalid_config(changes, message, small_data, tmp_path):
    with pytest.raises(InputError, match=message):
        demo(make_small_config(small_data, **changes), tmp_path)
    assert not list(tmp_path.iterdir())
