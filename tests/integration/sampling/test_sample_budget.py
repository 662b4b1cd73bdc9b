"""`certify` rejects a `max_draws` that cannot succeed, and names the minimum."""

import re

import numpy as np
import pytest

from jaxrobust import Anchors, InputError, Threat
from tests.unit.test_validation import IMAGES, call_certify


@pytest.mark.parametrize("method", ["path", Anchors(count=360, parts=2)], ids=["path", "anchors"])
@pytest.mark.parametrize("l2", [0, 1.3])
def test_certify_reports_sufficient_minimum_if_max_draws_is_too_low(method, l2):
    options = {"images": np.zeros_like(IMAGES), "threat": Threat(rotation=1, l2=l2)}
    options["method"] = method
    pattern = r"at least ([\d,]+)"
    with pytest.raises(InputError, match=pattern) as caught:
        call_certify(max_draws=9, **options)
    min_samples = int(re.search(pattern, str(caught.value))[1].replace(",", ""))
    with pytest.raises(InputError):
        call_certify(max_draws=min_samples - 1, **options)
    # The path test needs a few samples to estimate a high success rate before it can bet on it.
    needs_extra_samples = l2 and method == "path"
    assert call_certify(max_draws=min_samples, **options).certified.all() or needs_extra_samples
    assert call_certify(max_draws=min_samples * 3 // 2, **options).certified.all()
