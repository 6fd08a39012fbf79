"""Learning curves: the mean over seeds, with a band from the minimum to the maximum."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..arms import Arm
from ..by_class import ALL_CLASSES, ALL_DOMAINS
from .canvas import COLOURS, PanelGrid, measure_text, truncate_label

_MIN_PANEL_WIDTH = 1.3
_TOTAL_TITLES = {"IoU": "mean mIoU", "forgetting": "forgetting", "reward": "mean reward"}
# A narrower y range would magnify noise.
_MIN_Y_RANGE = {"IoU": 2, "forgetting": 2, "reward": 0.02}


def plot_overview_curves(curves: pd.DataFrame, arms: Sequence[Arm]) -> list[Figure]:
    """Plot the totals over all domains, then each domain's mIoU."""
    groups = curves[curves["class"] == ALL_CLASSES].groupby(["weather", "measure"], sort=False)
    panels = [
        (_TOTAL_TITLES[str(metric)] if domain == ALL_DOMAINS else f"mIoU in {domain}", rows)
        for (domain, metric), rows in sorted(groups, key=lambda group: group[0][0] != ALL_DOMAINS)
    ]
    return _plot_curves(panels, arms, height=0.95)


def plot_class_curves(curves: pd.DataFrame, arms: Sequence[Arm], metric: str) -> list[Figure]:
    groups = curves[curves["class"] != ALL_CLASSES].groupby("class", sort=False)
    panels = [(f"{name}: {metric}", rows) for name, rows in groups]
    return _plot_curves(panels, arms, height=0.7)


def _plot_curves(
    groups: list[tuple[str, pd.DataFrame]], arms: Sequence[Arm], height: float
) -> list[Figure]:
    names, runs = [arm.name for arm in arms], [arm.runs[0] for arm in arms]
    has_common_stages = len({(*run.stage_names, *run.stage_starts) for run in runs}) == 1
    stage_labels, x_label = runs[0].stage_names, "training step"
    widths = _MIN_PANEL_WIDTH * np.diff(runs[0].stage_starts) / np.ptp(runs[0].stage_starts)
    if has_common_stages and any(np.less(widths, [*map(measure_text, stage_labels)])):
        x_label += "; stages: " + ", ".join(f"{n} {s}" for n, s in enumerate(stage_labels, 1))
        stage_labels = [str(index + 1) for index in range(len(stage_labels))]
    grid = PanelGrid(
        len(groups),
        _MIN_PANEL_WIDTH,
        left=0.45,
        gap=0.38,
        x_label=x_label,
        title_lines=2,
        legend=names,
    )
    for panel, (title, rows) in zip(grid.add_panels(height), groups, strict=True):
        for name, curve in rows.sort_values("step").groupby("settings"):
            steps, colour = curve["step"].to_numpy(), COLOURS[names.index(str(name))]
            mean, low, high = curve[["mean", "lowest", "highest"]].to_numpy().T
            panel.plot(steps, mean, "." * (len(steps) < 9) + "-", c=colour, lw=1, markersize=4)
            panel.fill_between(steps, low, high, color=colour, alpha=0.13, linewidth=0)
        panel.set_title(truncate_label(title, grid.panel_width + 0.2), pad=13)
        low, high = panel.get_ylim()
        padding = max(0, _MIN_Y_RANGE[rows["measure"].iloc[0]] - (high - low)) / 2
        panel.set_ylim(low - padding, high + padding)
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        if has_common_stages:
            _mark_stages(panel, runs[0].stage_starts, stage_labels, grid.panel_width)
    return grid.figures


def _mark_stages(panel: Axes, starts: list[int], labels: list[str], panel_width: float) -> None:
    transform, widths = panel.get_xaxis_transform(), panel_width * np.diff(starts) / np.ptp(starts)
    panel.set_xlim(starts[0], starts[-1])
    panel.set_xticks(starts[:: math.ceil((measure_text(str(starts[-1])) + 0.08) / widths.min())])
    for index, (start, end) in enumerate(pairwise(starts)):
        if index % 2:
            panel.axvspan(start, end, color="0.95", linewidth=0, zorder=0)
        if measure_text(label := labels[index]) <= widths[index]:
            panel.text((start + end) / 2, 1.04, label, c="0.4", ha="center", transform=transform)
