"""Plots attacks.png, next to this file, from the runs that measurements.md describes.

usage: python docs/attack_figures.py RUNS
"""

import sys
from pathlib import Path

from matplotlib.figure import Figure

from jaxrobust import load_results
from jaxrobust.reporting.curves import make_sweep_panel
from jaxrobust.reporting.plots import plot_panel

runs = Path(sys.argv[1])
rows = {
    name: load_results(runs / f"figure{name}") for name in ("2", "2_adversarial", "3", "4", "5")
}
only_pgd = [row | {"setting": row["setting"] | {"attacks": ["pgd"]}} for row in rows["5"]]

figure = Figure(figsize=(11, 8), layout="constrained")
budget, length, targeted, medoid = figure.subplots(2, 2).flat
plot_panel(budget, make_sweep_panel(rows["2"], "top1", "barrage, 10 samples: ", shows_clean=False))
plot_panel(budget, make_sweep_panel(only_pgd, "top1", "barrage, 40 samples: ", shows_clean=False))
plot_panel(
    budget,
    make_sweep_panel(rows["2_adversarial"], "top1", "adversarial training: ", shows_clean=False),
)
plot_panel(length, make_sweep_panel(rows["3"], "top1"))
plot_panel(targeted, make_sweep_panel(rows["4"], "success"))
plot_panel(medoid, make_sweep_panel(rows["5"], "top1", shows_clean=False))
budget.set_title("Figure 2: against the budget, k = 5")
length.set_title("Figure 3: against k, at 8/255")
targeted.set_title("Figure 4: targeted, at 8/255")
medoid.set_title("Figure 5: the medoid and the mean of 40 samples, k = 5")
figure.savefig(Path(__file__).with_name("attacks.png"), dpi=90)
