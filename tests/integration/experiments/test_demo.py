"""The run directory of a small demo: what it records, rejects and recovers from."""

import json
import shutil

import filelock
import jax
import numpy as np
import pytest

import jaxrobust
from jaxrobust import InputError, Smoothing, Threat, load_model, load_results
from jaxrobust.cli.commands import execute_command
from jaxrobust.configs.base import make_base_config
from jaxrobust.data import load_dataset
from jaxrobust.experiments import studies
from jaxrobust.experiments.certifying import certify
from jaxrobust.experiments.demo import PICTURE, demo
from jaxrobust.experiments.training import train
from tests.helpers import FIXTURES, make_small_config


def make_demo_config(data, **changes):
    return make_small_config(data, data__every=5, **changes)


@pytest.fixture(scope="module")
def finished_run(small_data, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("finished")
    demo(make_demo_config(small_data), workdir)
    return workdir


@pytest.fixture
def workdir(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "a copy")


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_rows_equal_result_of_library_call(finished_run, small_data, key):
    rows = load_results(finished_run)
    assert [row["id"] for row in rows] == [0, 5, 10, 15, 20, 25]
    data = load_dataset(small_data)[:30:5]
    options = {"threat": Threat(rotation=10), "smoothing": Smoothing(pixel=0.12, disc=True)}
    expected = jaxrobust.certify(
        load_model(finished_run), data.images, data.labels, key=key, ids=data.ids, **options
    )
    assert expected.certified_correct.all()
    for name, values in vars(expected).items():
        assert name == "votes" or [row[name] for row in rows] == values.tolist()


def test_demo_stores_plot_and_attack(finished_run):
    assert (finished_run / PICTURE).read_bytes().startswith(b"\x89PNG")
    assert [row["setting"]["budget"] for row in load_results(finished_run, "attack")] == [0.1] * 6


@pytest.mark.parametrize("stage", ["train", "certify"])
def test_record_contains_format_config_and_versions(finished_run, stage):
    record = json.loads((finished_run / f"{stage}.json").read_text())
    assert record["format"] == 2
    assert record["versions"]["jax"] == jax.__version__
    assert record["config"]["smoothing"]["pixel"] == 0.12


@pytest.mark.parametrize(
    ("run_stage", "changes", "message"),
    [
        (train, {"smoothing__pixel": 0.25}, "smoothing.pixel was 0.12 and is now 0.25"),
        (train, {"data__train": "digits:test"}, "data was"),
        (train, {"seed": 1}, "seed was 0 and is now 1"),
        (certify, {"smoothing__pixel": 0.25}, "smoothing.pixel was 0.12 and is now 0.25"),
        (certify, {"threat__rotation": 5}, "threat.rotation was 10.0 and is now 5.0"),
        (certify, {"data__first": 1}, "data.contents was"),
        (certify, {"certify__method": "anchors"}, "method was path"),
        (certify, {"model__name": "resnet20"}, "model.name was mnist"),
        (certify, {"seed": 1}, "seed was 0"),
    ],
)
def test_changed_setting_raises_and_changes_no_file(
    workdir, small_data, run_stage, changes, message
):
    expected = read_all_files(workdir)
    with pytest.raises(InputError, match=message):
        run_stage(make_demo_config(small_data, **changes), workdir)
    assert read_all_files(workdir) == expected


def test_certify_raises_for_changed_checkpoint(workdir, small_data, tmp_path):
    train(make_small_config(small_data, train__epochs=1), tmp_path / "other")
    with pytest.raises(InputError, match="checkpoint was"):
        certify(make_demo_config(small_data, model__run=str(tmp_path / "other")), workdir)


def test_certify_recomputes_truncated_row_after_data_moves(
    workdir, finished_run, small_data, tmp_path
):
    (path,) = (workdir / "certify").iterdir()
    path.write_bytes(path.read_bytes()[:-300])
    assert len(load_results(workdir)) == 4
    moved_data = shutil.copy(small_data, tmp_path / "moved.npz")
    rows = certify(make_demo_config(moved_data, certify__chunk_size=50), workdir)
    assert rows == load_results(workdir) == load_results(finished_run)


def test_certify_extends_run_when_limit_is_removed(workdir, finished_run, small_data):
    rows = certify(make_demo_config(small_data, data__limit=0), workdir)
    assert len(rows) == 10
    assert rows[:6] == load_results(finished_run)
    assert rows == load_results(workdir)


def test_study_scores_model_of_ordinary_run(workdir, small_data):
    config = make_demo_config(small_data, study__threat=(0.5, 1))
    runs = studies.plan(config, workdir, training=False)
    assert {run.config.model.run for run in runs} == {str(workdir)}
    summary = execute_command("certify", config, str(workdir))
    assert "on 6 images" in summary
    assert sum(line.lstrip().startswith("100.0%") for line in summary.splitlines()) == 2


def test_train_raises_for_rows_of_deleted_model(workdir, small_data):
    shutil.rmtree(workdir / "train")
    with pytest.raises(InputError, match="another model"):
        train(make_small_config(small_data, seed=1), workdir)


def test_checkpoint_of_overwritten_copy_is_rejected(workdir, small_data):
    record = json.loads((workdir / "train.json").read_text())
    record["settings"]["seed"] = 1
    (workdir / "train.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="belongs to a run with other settings"):
        load_model(workdir)
    with pytest.raises(InputError, match="belongs to a run with other settings"):
        train(make_small_config(small_data, seed=1), workdir)


@pytest.mark.parametrize("lock_name", [".train.lock", ".train.3.lock"])
def test_train_raises_while_any_host_holds_lock(workdir, small_data, lock_name):
    with filelock.FileLock(workdir / lock_name), pytest.raises(InputError, match="Another process"):
        train(make_small_config(small_data), workdir)


def test_load_results_raises_for_corrupt_row(workdir):
    (path,) = (workdir / "certify").iterdir()
    path.write_bytes(b"?" + path.read_bytes())
    with pytest.raises(InputError, match=f"Line 1 of .*{path.name}"):
        load_results(workdir)


def test_load_model_raises_for_corrupt_checkpoint(workdir):
    for path in (workdir / "train").rglob("d/*"):
        path.write_bytes(b"")
    with pytest.raises(InputError, match=r"checkpoint .* is corrupt"):
        load_model(workdir)


def test_load_model_raises_for_newer_format(workdir):
    (workdir / "train.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="Upgrade jaxrobust"):
        load_model(workdir)


def test_format_1_run_loads_and_resumes(tmp_path, monkeypatch):
    """Version 0.1.0 wrote the fixture, with patterned weights so that it compresses well."""
    workdir = shutil.copytree(FIXTURES / "format1", tmp_path / "run")
    expected = json.loads((workdir / "expected.json").read_text())
    images = np.linspace(0, 1, 128, dtype=np.float32).reshape(2, 8, 8, 1)
    np.testing.assert_allclose(load_model(workdir)(images), expected["logits"], rtol=1e-4)
    assert load_results(workdir) == expected["rows"]
    monkeypatch.chdir(workdir)
    config = make_base_config()
    config.update(json.loads((workdir / "certify.json").read_text())["config"])
    train(config, workdir)
    assert certify(config, workdir) == expected["rows"]
