"""The text that each command prints, for the stored runs of release 0.2.0."""

import pytest

from jaxrobust import Smoothing, Threat, load_results
from jaxrobust.reporting import summaries
from tests.unit.runs.helpers import STORED_RUNS


def split_lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def make_certify_row(label, radius, status):
    is_certified = status == "certified"
    return {
        "true_label": 1,
        "label": label,
        "radius": radius,
        "status": status,
        "certified": is_certified,
        "certified_correct": is_certified and label == 1,
        "forward_passes": 1000,
    }


def test_certification_summary_counts_only_correct_labels_at_each_radius():
    rows = [
        make_certify_row(1, 10, "certified"),
        make_certify_row(0, 10, "certified"),
        make_certify_row(1, 5, "low_votes"),
        make_certify_row(None, 0, "abstained"),
    ]
    text = summaries.summarize_certification(rows, Threat(rotation=10), Smoothing(pixel=0.1), 0.01)
    assert [line.partition(";")[0] for line in split_lines(text)[:7]] == [
        "Threat(rotation=10.0) against Smoothing(pixel=0.1), alpha=0.01",
        "Certified accuracy 25.0% (1 of 4",
        "up to 7.5 degrees 25.0% (1 of 4",
        "up to 5 degrees 50.0% (2 of 4",
        "up to 2.5 degrees 50.0% (2 of 4",
        "Forward passes 1,000 per image",
        "1 certified with an incorrect label.",
    ]


def test_certification_summary_of_votes_extends_beyond_threat():
    rows = load_results(STORED_RUNS / "fixed")
    assert "up to l2 0.2 " in summaries.summarize_certification(rows, Threat(l2=0.1), None, 0.01)


def test_evaluation_summary_has_one_row_for_k_0():
    workdir = STORED_RUNS / "barrage"
    text = summaries.summarize_evaluation(load_results(workdir, "evaluate"), workdir)
    expected = [["0", "1", "mean"], ["1", "1", "mean"], ["1", "2", "mean"], ["1", "2", "vote"]]
    assert [line.split()[:3] for line in text.splitlines()[2:]] == expected


@pytest.mark.parametrize(
    ("name", "expected"), [("smoothing", "clean"), ("transfer", "adversarial")]
)
def test_evaluation_summary_names_kind_of_images(name, expected):
    rows = load_results(STORED_RUNS / name, "evaluate")
    assert f"3 {expected} images" in summaries.summarize_evaluation(rows, STORED_RUNS / name)


def test_corruptions_summary_counts_abstentions_as_incorrect():
    rows = [{"true_label": 1, "label": {"fog": 1, "snow": None}}]
    lines = split_lines(summaries.summarize_corruptions(rows, 5))
    assert lines[3].startswith("mean 50.0%")
    assert lines[4].startswith("50.0% of the predictions abstain")


@pytest.mark.parametrize(("name", "expected"), [("smoothing", True), ("barrage", False)])
def test_attack_summary_compares_with_certificates_if_run_has_them(name, expected):
    rows = load_results(STORED_RUNS / name, "attack")
    assert ("are certified" in summaries.summarize_attacks(rows, STORED_RUNS / name)) == expected


def test_attack_summary_does_not_compare_with_certificates_of_other_threat():
    rows = load_results(STORED_RUNS / "smoothing", "attack")
    rows[0]["setting"]["threat"]["rotation"] = 6.0
    assert "certified" not in summaries.summarize_attacks(rows, STORED_RUNS / "smoothing")


def test_surrogates_summary_is_in_grey_levels():
    errors = {"jpeg": {"images": 8, "surrogate": 0.1, "identity": 0.2}}
    assert split_lines(summaries.summarize_surrogates(errors))[2] == "jpeg 25.50 51.00"
