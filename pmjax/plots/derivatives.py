"""A plot of the derivatives that `sensitivity` estimates."""

import pandas as pd
from matplotlib.figure import Figure

from pmjax.plots.layout import escape_text, use_paper_style
from pmjax.plots.layout import figure as new_figure
from pmjax.plots.style import COLORS


def plot_derivatives(table: pd.DataFrame, figure: Figure | None = None) -> Figure:
    """Plot `Sensitivity.to_frame()` with 95% intervals. Parameters differ in their units, so each has a panel."""
    groups = list(table.groupby("parameter", sort=False))
    heights = [len(rows) + 0.5 for _, rows in groups]
    if figure is None:
        figure = new_figure("column", 0.3 + 0.45 * len(groups) + 0.14 * sum(heights))
    with use_paper_style(figure):
        panels = figure.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0]
        for ax, (name, rows) in zip(panels, groups, strict=True):
            ax.axvline(0, color="0.6", lw=0.8)
            ax.errorbar(rows.derivative, range(len(rows)), xerr=1.96 * rows.stderr, fmt="o", color=COLORS[0], capsize=2)
            ax.set_yticks(range(len(rows)), list(map(escape_text, rows.entry)))
            ax.set_ylim(len(rows) - 0.25, -0.75)
            ax.set_title(f"{escape_text(name)} ({rows.method.iloc[0]})", loc="left", size="medium")
        panels[-1].set_xlabel("derivative of expected regret (95% CI)")
    return figure
