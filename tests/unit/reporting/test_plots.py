"""The points that the plots of reports and of attack sweeps show."""

import numpy as np
import pytest

from jaxrobust import load_results
from jaxrobust.reporting.curves import (
    estimate_certified_accuracies,
    iterate_report_panels,
    make_sweep_panels,
)
from jaxrobust.reporting.plots import make_figure, plot_sweep
from tests.unit.reporting.helpers import read_groups, write_attack_run, write_certify_run


def list_plotted_points(panels):
    """Returns the (x, y) points of each line and each set of stars in the first panel."""
    return [line.get_xydata().round(6).tolist() for line in make_figure(panels).axes[0].lines]


def test_certified_curve_counts_only_correct_labels(tmp_path):
    write_certify_run(tmp_path, 400)
    (group,) = read_groups(tmp_path)
    estimates = estimate_certified_accuracies(group, np.array([0, 0.2, 0.21, 0.5, 0.51]))
    assert [estimate.mean for estimate in estimates] == pytest.approx([98, 98, 80, 80, 0])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("attack_linf", [[[8, 30], [16, 10]], [[16, 16]], [[8, 80], [16, 60]], [[16, 36]]]),
        ("attack_k", [[[5, 10], [10, 60]], [[5, 16], [10, 36]], [[0, 0], [5, 30], [10, 80]]]),
    ],
)
def test_report_plots_sweep_with_published_points(tmp_path, name, expected):
    write_attack_run(tmp_path, [(5, 16), (5, 8), (10, 16), (10, 8), (0, 8)])
    panels = dict(iterate_report_panels(read_groups(tmp_path)))
    assert list_plotted_points(panels[name]) == expected


def test_sweep_has_attacked_and_clean_curve_for_each_k(tmp_path):
    write_attack_run(tmp_path, [(5, 16), (5, 8), (10, 16), (10, 8)])
    panels = make_sweep_panels(load_results(tmp_path))
    labels = [curve.label for curve in panels[0].curves]
    assert labels == ["pgd, k=5", "no attack, k=5", "pgd, k=10", "no attack, k=10"]
    assert list_plotted_points(panels)[:2] == [[[8, 30], [16, 10]], [[8, 100], [16, 100]]]


def test_plot_sweep_writes_nothing_for_single_setting(tmp_path):
    write_attack_run(tmp_path, [(5, 16)])
    plot_sweep(load_results(tmp_path), tmp_path / "attack.png")
    assert not (tmp_path / "attack.png").exists()
