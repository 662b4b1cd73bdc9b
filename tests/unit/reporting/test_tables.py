"""Which measurements a report's table averages, and which published results it shows."""

import shutil

import pytest
from scipy import stats

from jaxrobust.reporting.tables import make_data_table, make_display_table
from tests.unit.reporting.helpers import read_groups, write_attack_run, write_certify_run


def read_table_rows(root):
    table = make_data_table(read_groups(root))
    return [dict(zip(table.header, row, strict=True)) for row in table.rows]


def test_table_averages_seeds_and_counts_copies_once(tmp_path):
    for seed, correct_count in enumerate((400, 420, 440)):
        write_certify_run(tmp_path / f"seed{seed}", correct_count, seed=seed)
    shutil.copytree(tmp_path / "seed2", tmp_path / "seed2 copy")
    (row,) = read_table_rows(tmp_path)
    interval = stats.binomtest(420, 500).proportion_ci()
    actual = [row[name] for name in ("seeds", "percent", "low", "high", "sd")]
    assert actual == pytest.approx([3, 84, 100 * interval.low, 100 * interval.high, 4], abs=1e-3)


def test_table_separates_models_with_other_training_settings(tmp_path):
    write_certify_run(tmp_path / "a", 400)
    write_certify_run(tmp_path / "b", 300, learning_rate=0.2)
    differences = [row["other settings"] for row in read_table_rows(tmp_path)]
    assert differences == ["train.learning_rate=0.1", "train.learning_rate=0.2"]


def test_table_separates_unfinished_run_and_bounds_its_result(tmp_path):
    write_certify_run(tmp_path / "a", 400)
    write_certify_run(tmp_path / "b", 100, row_count=100, seed=3)
    finished, unfinished = read_table_rows(tmp_path)
    assert (finished["finished"], unfinished["finished"], unfinished["seeds"]) == (True, False, 1)
    assert "Unfinished: 100 of 500 images" in unfinished["notes"]
    assert "between 20.0 and 100.0" in unfinished["notes"]


@pytest.mark.parametrize(
    ("options", "expected_percentage", "expected_note"),
    [
        ({}, 98.2, "Published by TSS for mnist_brightness."),
        ({"source": "other"}, 98.2, "on other images than these."),
        ({"row_count": 100}, 98.2, "on other images than these."),
        ({"brightness": 0.3, "caveats": ["A caveat."]}, None, "A caveat."),
    ],
)
def test_table_shows_tss_result_only_for_same_threat(
    tmp_path, options, expected_percentage, expected_note
):
    write_certify_run(tmp_path, 50, **options)
    (row,) = read_table_rows(tmp_path)
    assert row["published"] == expected_percentage
    assert row["notes"].endswith(expected_note)


def test_table_shows_bart_result_only_for_same_budget_and_k(tmp_path):
    write_attack_run(tmp_path, [(5, 16), (5, 8), (10, 16), (7, 16)])
    rows = [row for row in read_table_rows(tmp_path) if row["measure"] == "top-1"]
    assert [row["published"] for row in rows] == [16, None, 36, None]


def test_display_table_moves_common_settings_to_title(tmp_path):
    write_certify_run(tmp_path / "a", 400)
    write_certify_run(tmp_path / "b", 450, brightness=0.3)
    table = make_display_table(read_groups(tmp_path))
    assert table.header == ["run", "threat", "certified", "published certified", "notes"]
    assert table.title.endswith("alpha: 0.001; seeds: 1; images: 500")
