"""The runs that release 0.2.0 stored. tests/integration/runs resumes the other launches."""

import json

import numpy as np
import pytest

from jaxrobust import load_model, load_results, load_surrogates
from jaxrobust.experiments.certifying import load_votes
from jaxrobust.runs.directory import read_record
from tests.unit.runs.helpers import (
    EXPECTED_RESULTS,
    GENERATOR,
    LAUNCH_IDS,
    LAUNCHES,
    QUICK_LAUNCH_IDS,
    assert_resumes_without_computing,
    drop_settings,
    enter_stored_runs,
    load_launch_config,
    read_computed_output,
)


@pytest.fixture
def stored_runs(tmp_path, monkeypatch):
    return enter_stored_runs(tmp_path, monkeypatch)


def edit_json(path, edit):
    contents = json.loads(path.read_text())
    edit(contents)
    path.write_text(json.dumps(contents))


@pytest.mark.parametrize("launch_id", QUICK_LAUNCH_IDS)
def test_stored_run_resumes_without_computing(stored_runs, launch_id):
    assert_resumes_without_computing(stored_runs, LAUNCH_IDS.index(launch_id))


def test_every_stored_run_loads(stored_runs):
    for (workdir, stage, changes), expected in zip(LAUNCHES, EXPECTED_RESULTS, strict=True):
        if stage == "train":
            model = load_model(workdir, network=changes.get("model.name"))
            np.testing.assert_allclose(model(GENERATOR["PROBE_IMAGES"]), expected, atol=1e-4)
        elif stage == "surrogates":
            assert load_surrogates(workdir).keys() == expected.keys()
        elif stage != "study":
            rows = drop_settings(load_results(workdir, stage))
            assert all(row in rows for row in drop_settings(expected))
    assert len(load_votes("fixed").counts) == 3


@pytest.mark.parametrize("stage", ["attack", "corruptions"])
def test_stored_default_vote_resumes_with_fixed_samples(stored_runs, stage):
    launch = next(launch for launch in LAUNCHES if launch[1] == stage)
    workdir = stored_runs / launch[0]
    # The fixtures have 20 samples. These edits give the files that the default of 0.2.0 wrote.
    record_path = workdir / f"{stage}.json"
    edit_json(record_path, lambda record: record["config"][stage].update(samples=0))
    if stage == "attack":
        setting_path = workdir / "attack/1/setting.json"
        edit_json(setting_path, lambda setting: setting.update(samples=None))
        edit_json(setting_path, lambda setting: setting["ensemble"].update(samples=1000))
    else:
        edit_json(record_path, lambda record: record["settings"].update(samples=1000))
    output_before = read_computed_output(stored_runs)
    config = load_launch_config(*launch)
    for _ in range(2):
        config[stage].samples = read_record(workdir, stage)["config"][stage]["samples"]
        GENERATOR["launch"](workdir, stage, config)
        assert read_computed_output(stored_runs) == output_before
