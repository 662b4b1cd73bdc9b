import importlib.util
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from skimage import restoration

from jaxrobust.transforms import host


def denoise_small_image(seed):
    """Calls both functions whose libraries warn about an image of this size."""
    image = np.random.default_rng(seed).random((9, 4, 3), np.float32)
    host.shrink_wavelets(image, 2, True, False, True)
    host.denoise_nonlocal_means(image, 1.0, 3, 1, True)


def test_import_installs_no_warning_filter():
    spec = importlib.util.find_spec(host.__name__)
    with warnings.catch_warnings():
        warnings.resetwarnings()
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
        assert warnings.filters == []


@pytest.mark.filterwarnings("error")
def test_denoisers_neither_warn_nor_change_warning_filters_in_concurrent_threads():
    denoise_small_image(0)  # Completes scikit-image's lazy imports, which may add filters.
    expected = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(denoise_small_image, range(24)))
    assert warnings.filters == expected
    with pytest.raises(UserWarning, match="image is size 4 on the last axis"):
        restoration.estimate_sigma(np.eye(4))
