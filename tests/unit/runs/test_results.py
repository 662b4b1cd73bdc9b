"""Reading rows from files that are truncated, corrupt or of format 1."""

import shutil

import pytest

from jaxrobust import InputError, load_results
from jaxrobust.runs.results import read_rows, read_setting
from tests.unit.runs.helpers import STORED_RUNS


@pytest.fixture
def format_1_run(tmp_path):
    return shutil.copytree(STORED_RUNS / "fixed", tmp_path / "run")


def test_read_rows_skips_truncated_last_line(tmp_path):
    (tmp_path / "1.jsonl").write_text('{"id": 2}\n{"id": 1}\n{"id": 3}')
    assert read_rows(tmp_path) == [{"id": 1}, {"id": 2}]


@pytest.mark.parametrize("line", ['{"id": ', "[1]", "{}", '{"id": []}'])
def test_read_rows_raises_for_corrupt_line(tmp_path, line):
    (tmp_path / "1.jsonl").write_text(f'{{"id": 0}}\n{line}\n')
    with pytest.raises(InputError, match=r"Line 2 of .* is corrupt"):
        read_rows(tmp_path)


@pytest.mark.parametrize("contents", ["{", "[]"])
def test_read_setting_raises_for_corrupt_file(tmp_path, contents):
    (tmp_path / "setting.json").write_text(contents)
    with pytest.raises(InputError, match="is corrupt"):
        read_setting(tmp_path)


def test_duplicate_files_of_format_1_count_once(format_1_run):
    shutil.copy(next(format_1_run.glob("certify/*")), format_1_run / "certify/1.jsonl")
    assert len(load_results(format_1_run)) == 3


def test_conflicting_files_of_format_1_do_not_count(format_1_run):
    shutil.copy(next(STORED_RUNS.glob("anchors/certify/*")), format_1_run / "certify/0.jsonl")
    with pytest.warns(UserWarning, match="different results for the same image"):
        assert load_results(format_1_run) == []
