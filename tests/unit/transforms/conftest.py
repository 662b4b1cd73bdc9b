import pytest

from tests.reference.photographs import load_photographs
from tests.unit.transforms.helpers import DENOISER_SHAPE


@pytest.fixture
def photograph():
    return load_photographs(DENOISER_SHAPE)[1]


@pytest.fixture
def cotangent(rng):
    return rng.normal(size=DENOISER_SHAPE).astype("f4")
