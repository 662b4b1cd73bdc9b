import jax
import numpy as np
import pytest

from jaxrobust import ABSTAIN, predict
from jaxrobust.sampling import vote_counts
from tests.unit.sampling.helpers import RANDOM_IMAGES, UNIT_NOISE, classify_brightness


@pytest.mark.numerical
@pytest.mark.parametrize(
    ("images", "ids"),
    [
        (RANDOM_IMAGES[[0, 1, 1]], None),
        (np.uint8(255 * RANDOM_IMAGES[:3]), None),
        (RANDOM_IMAGES[:3], np.array([5, 0, 9])),
    ],
    ids=["duplicates", "uint8", "explicit_ids"],
)
def test_vote_counts_matches_predict(images, ids, key):
    options = {"defense": UNIT_NOISE, "samples": 50, "ids": ids}
    counts = jax.jit(lambda x: vote_counts(key, classify_brightness, x, **options))(images)
    scores = predict(classify_brightness, images, key=key, **options).scores
    np.testing.assert_array_equal(counts, np.rint(50 * scores))


def test_abstain_raises_when_used_as_index():
    with pytest.raises(IndexError):
        np.arange(10)[np.array([ABSTAIN])]
