"""Every launch that release 0.2.0 stored resumes with nothing to compute."""

import pytest

from tests.unit.runs.helpers import (
    LAUNCH_IDS,
    QUICK_LAUNCH_IDS,
    assert_resumes_without_computing,
    enter_stored_runs,
)


@pytest.mark.parametrize(
    "launch_index",
    [
        pytest.param(index, id=launch_id)
        for index, launch_id in enumerate(LAUNCH_IDS)
        if launch_id not in QUICK_LAUNCH_IDS
    ],
)
def test_stored_run_resumes_without_computing(tmp_path, monkeypatch, launch_index):
    assert_resumes_without_computing(enter_stored_runs(tmp_path, monkeypatch), launch_index)
