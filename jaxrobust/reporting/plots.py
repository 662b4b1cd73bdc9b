"""Renders accuracy curves with Matplotlib, for reports and for the sweep of one attack command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxrobust.reporting.aggregation import MeasurementGroup
from jaxrobust.reporting.curves import Curve, Panel, iterate_report_panels, make_sweep_panels
from jaxrobust.runs.rows import AttackRow
from jaxrobust.tables import escape_control_characters

_DPI = 130
_LINE_STYLES: dict[str, dict[str, Any]] = {
    "points": {"marker": "o"},
    "steps": {"drawstyle": "steps-pre"},
    "dashed": {"linestyle": "--"},
}


def save_report_plots(groups: Sequence[MeasurementGroup], directory: Path) -> list[str]:
    """Saves each plot of a report in `directory` as PNG and PDF, and returns the PNG file names."""
    file_names = []
    for name, panels in iterate_report_panels(groups):
        figure = make_figure(panels)
        figure.savefig(directory / f"{name}.png", dpi=_DPI)
        figure.savefig(directory / f"{name}.pdf")
        file_names.append(f"{name}.png")
    return file_names


def plot_sweep(rows: Sequence[AttackRow], path: Path) -> None:
    """Saves each attack's scores against the first numeric setting that varies, if one does."""
    if panels := make_sweep_panels(rows):
        make_figure(panels).savefig(path, dpi=_DPI)


def make_figure(panels: Sequence[Panel]) -> Figure:
    """Returns a figure with `panels` in one row."""
    max_curve_count = max(len(panel.curves) for panel in panels)
    figure = Figure(figsize=(6 * len(panels), 4.2 + 0.18 * max_curve_count), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        plot_panel(axes, panel)
    return figure


def plot_panel(axes: Axes, panel: Panel) -> None:
    """Adds the panel's curves and their 95% intervals to `axes`, with the legend below."""
    for curve in panel.curves:
        _plot_curve(axes, curve)
    axes.set(xlabel=panel.x_label, ylabel=f"{panel.y_label} (%)", ylim=(-2, 102))
    axes.update_datalim([(0, 0)])
    axes.autoscale_view(scaley=False)
    axes.xaxis.set_major_locator(
        MaxNLocator(8, steps=[1, 2, 2.5, 5, 10], integer=panel.has_integer_x)
    )
    axes.spines[["top", "right"]].set_visible(False)
    legend = axes.legend(
        frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(0, -0.15)
    )
    for text in legend.get_texts():
        text.set_parse_math(False)


def _plot_curve(axes: Axes, curve: Curve) -> None:
    means, lows, highs = np.transpose(
        [(item.mean, item.low, item.high) for item in curve.estimates]
    )
    # Matplotlib omits a label that starts with an underscore, hence the leading space.
    label = f" {escape_control_characters(curve.label)}"
    (line,) = axes.plot(curve.x_values, means, label=label, **_LINE_STYLES[curve.style])
    color = line.get_color()
    if len(curve.x_values) == 1:
        axes.vlines(curve.x_values, lows, highs, color=color, alpha=0.4)
    axes.fill_between(
        curve.x_values,
        lows,
        highs,
        step="pre" if curve.style == "steps" else None,
        color=color,
        alpha=0.12,
        linewidth=0,
    )
    if curve.published_points:
        _plot_published_points(axes, curve, color)


def _plot_published_points(axes: Axes, curve: Curve, color: Any) -> None:
    """Adds stars, which are hollow unless the paper is known to have used the same images."""
    label = " published" if curve.has_published_images else " published, on the paper's images"
    is_in_legend = label in axes.get_legend_handles_labels()[1]
    axes.plot(
        *zip(*curve.published_points, strict=True),
        "*",
        label=None if is_in_legend else label,
        color=color,
        markerfacecolor=color if curve.has_published_images else "none",
        markersize=13,
    )
