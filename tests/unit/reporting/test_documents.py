"""The files and the text that `report` produces."""

import csv
import shutil

from markdown_it import MarkdownIt

from jaxrobust.experiments.reporting import report
from tests.helpers import FIXTURES
from tests.unit.reporting.helpers import write_attack_run, write_certify_run, write_record


def test_report_shows_notes_in_every_format(tmp_path):
    write_certify_run(tmp_path, 100, row_count=100)
    outputs = [report(tmp_path)]
    for name in ("report.md", "certify.tex", "certify.csv"):
        outputs.append((tmp_path / "report" / name).read_text("utf-8"))
    assert all("Unfinished: 100 of 500 images" in output for output in outputs)
    assert (tmp_path / "report/certified_brightness.pdf").read_bytes().startswith(b"%PDF")


def test_report_escapes_run_names(tmp_path):
    names = ["=1+2", "[a]|<b>*x*_$\\input{y}%&\n\x1b"]
    for learning_rate, name in enumerate(names):
        write_certify_run(tmp_path / name, 400, learning_rate=learning_rate)
    assert "\x1b" not in report(tmp_path)
    expected = names[1].replace("\n", "\\n").replace("\x1b", "\\x1b")
    with (tmp_path / "report/certify.csv").open(newline="", encoding="utf-8") as file:
        assert [row["run"] for row in csv.DictReader(file)] == ["'=1+2", expected]
    markdown = (tmp_path / "report/report.md").read_text("utf-8")
    tokens = MarkdownIt().enable("table").parse(markdown)
    inline = [[(child.type, child.content) for child in token.children or ()] for token in tokens]
    assert [("text", expected)] in inline


def test_report_without_results_lists_unfinished_runs(tmp_path):
    write_record(tmp_path, "train", "demo", {"steps": 90})
    assert report(tmp_path).endswith("step 0 of 90.\nThere are no results yet.")


def test_report_plots_examples_when_clean_images_are_missing(tmp_path):
    write_attack_run(tmp_path, [(5, 16)])
    assert "lack the clean images" in report(tmp_path)
    assert (tmp_path / "report/examples_1.png").exists()


def test_report_omits_examples_when_attacked_images_are_missing(tmp_path):
    write_attack_run(tmp_path, [(5, 16)])
    shutil.rmtree(tmp_path / "attack/1/images")
    text = report(tmp_path)
    assert "Accuracy under attack" in text
    assert "are not plotted" in text


def test_report_opens_run_of_release_0_1_0(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format1", tmp_path / "run"))
    assert "0.0 (0.0 to 70.8)" in report(".")
    assert (tmp_path / "run/report/ranges_1.png").exists()
