"""Opening a stage: the check of its settings, and the upgrade of format 1."""

import shutil

import pytest

from jaxrobust import InputError, load_results
from jaxrobust.runs import stages
from jaxrobust.runs.digests import RowDigests
from jaxrobust.runs.directory import read_record
from jaxrobust.runs.results import RowWriter
from jaxrobust.runs.stages import open_stage
from tests.unit.runs.helpers import STORED_RUNS


def launch_stage(workdir, settings, image_ids=()):
    with open_stage(workdir, "certify", settings, {}) as stage:
        for image_id in image_ids:
            RowWriter(stage.directory).write(RowDigests(stage.record).add_digest({"id": image_id}))


def test_open_stage_accepts_other_settings_without_output(tmp_path):
    launch_stage(tmp_path, {"seed": 0})
    launch_stage(tmp_path, {"seed": 1})
    assert read_record(tmp_path, "certify")["settings"] == {"seed": 1}


def test_open_stage_raises_for_other_settings_with_output(tmp_path):
    launch_stage(tmp_path, {"seed": 0}, [0])
    with pytest.raises(InputError, match="seed was 0 and is now 1") as error:
        launch_stage(tmp_path, {"seed": 1})
    assert error.value.parameter == "workdir"
    assert load_results(tmp_path) == [{"id": 0}]


def test_open_stage_raises_for_output_without_record(tmp_path):
    launch_stage(tmp_path, {}, [0])
    (tmp_path / "certify.json").unlink()
    with pytest.raises(InputError, match="is missing"):
        launch_stage(tmp_path, {})


def test_rows_without_digest_do_not_count_in_format_2(tmp_path):
    launch_stage(tmp_path, {}, [1])
    shutil.copy(next(STORED_RUNS.glob("fixed/certify/*")), tmp_path / "certify/0.jsonl")
    assert load_results(tmp_path) == [{"id": 1}]


def test_interrupted_upgrade_of_format_1_loses_no_row(tmp_path, monkeypatch):
    workdir = shutil.copytree(STORED_RUNS / "fixed", tmp_path / "run")
    expected = load_results(workdir)
    settings = read_record(workdir, "certify")["settings"]

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(stages, "write_json", interrupt)
        with pytest.raises(KeyboardInterrupt):
            launch_stage(workdir, settings)
    assert load_results(workdir) == expected
    launch_stage(workdir, settings)
    assert read_record(workdir, "certify")["format"] == 2
    assert load_results(workdir) == expected
