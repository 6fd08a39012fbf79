"""Figures by class and domain: IoU differences with intervals, and the agents' actions."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..by_class import ACTION_TITLES, pivot_frame
from ..tables import split_evenly
from .canvas import COLOURS, LINE_HEIGHT, PanelGrid, measure_margin, truncate_label, wrap_settings

_MAX_LABEL_WIDTH = 1.0
_MAX_STAGES_PER_PANEL, _STAGE_WIDTH = 12, 0.31


def plot_class_differences(
    differences: pd.DataFrame, names: Sequence[str], zero_label: str, x_label: str
) -> list[Figure]:
    """Plot one panel per domain, and one colour for each of the contrasts `names`."""
    cells = pivot_frame(differences, "class", "weather", "difference")
    labels = {name: truncate_label(name, _MAX_LABEL_WIDTH) for name in cells.index}
    left, legend = measure_margin([*labels.values()]), [zero_label, *names]
    grid = PanelGrid(len(cells.columns), 0.75, left=left, gap=0.1, x_label=x_label, legend=legend)
    # With two seeds an interval can be ten times the largest difference, so the axis clips it.
    magnitudes = differences["difference"].abs()
    extent = (magnitudes + differences["95% margin"].fillna(0)).max()
    limit = max(1.6, 1.05 * min(extent, 1.6 * magnitudes.max()))
    # Three ticks, set in from the edges, cannot overlap each other or those of the next panel.
    tick = math.floor(0.7 * limit) if limit < 15 else 5 * math.floor(0.7 * limit / 5)
    row_height = max(LINE_HEIGHT, 0.04 + 0.055 * len(names))
    for classes in grid.split_rows(list(labels), row_height):
        panels = grid.add_panels(row_height * len(classes))
        for panel, domain in zip(panels, cells.columns, strict=True):
            is_shown = differences["weather"].eq(domain) & differences["class"].isin(classes)
            _plot_intervals(panel, differences[is_shown], names, classes)
            panel.barh(range(0, len(classes), 2), 2 * limit, 1, -limit, color="0.95", zorder=0)
            panel.axvline(0, color=COLOURS[0], linewidth=0.8)
            title = truncate_label(domain, grid.panel_width)
            panel.set(xlim=(-limit, limit), xticks=(-tick, 0, tick), title=title)
            panel.spines["left"].set_visible(False)
        grid.label_rows(panels, [labels[name] for name in classes])
    return grid.figures


def _plot_intervals(
    panel: Axes, differences: pd.DataFrame, names: Sequence[str], classes: Sequence[str]
) -> None:
    for index, (name, colour) in enumerate(zip(names, COLOURS[1:], strict=False)):
        rows = differences[differences["settings"] == name]
        mean, margin = rows[["difference", "95% margin"]].to_numpy().T
        shift = 0.8 * ((index + 0.5) / len(names) - 0.5)
        y = np.array([classes.index(class_name) + shift for class_name in rows["class"]])
        panel.hlines(y, mean - margin, mean + margin, colour, linewidth=0.8, alpha=0.6)
        fills = np.where(np.abs(mean) > margin, colour, "white").tolist()
        panel.scatter(mean, y, 10, fills, edgecolors=colour, linewidths=0.8, zorder=3)


def plot_action_means(means: pd.DataFrame, field: str) -> list[Figure]:
    """Plot a heat map of the action `field` for each arm in `means`."""
    column = ACTION_TITLES[field]
    labels = {name: truncate_label(name, _MAX_LABEL_WIDTH) for name in means["class"].unique()}
    heat_maps = [
        (str(name), cells[list(stages)].reindex(list(labels)))
        for name, rows in means.groupby("settings", sort=False)
        for cells in [pivot_frame(rows, "class", "weather", column)]
        for stages in split_evenly(list(cells.columns), _MAX_STAGES_PER_PANEL)
    ]
    min_width = max(1.2, _STAGE_WIDTH * max(len(cells.columns) for _, cells in heat_maps))
    titles = [wrap_settings(name, min_width) for name, _ in heat_maps]
    stage_labels = {s: truncate_label(s, _MAX_LABEL_WIDTH) for s in means["weather"].unique()}
    grid = PanelGrid(
        len(heat_maps),
        min_width,
        left=measure_margin([*labels.values()]),
        gap=0.12,
        x_label=f"{column} in each stage",
        title_lines=max(title.count("\n") + 1 for title in titles),
        tick_height=measure_margin([*stage_labels.values()]),
    )
    # Dark means high priority: a low rank, or a large offset or weight.
    colour_map = "Blues_r" if field == "rank" else "Blues"
    limits = means[column].min(), means[column].max()
    for classes in grid.split_rows(list(labels), LINE_HEIGHT):
        panels = grid.add_panels(LINE_HEIGHT * len(classes))
        for panel, title, (_, cells) in zip(panels, titles, heat_maps, strict=True):
            _plot_heat_map(panel, cells.loc[list(classes)].to_numpy(), colour_map, limits)
            ticks = [stage_labels[stage] for stage in cells.columns]
            panel.set_xticks(range(len(ticks)), ticks, rotation=90)
            panel.set_title(title)
        grid.label_rows(panels, [labels[name] for name in classes])
    return grid.figures


def _plot_heat_map(
    panel: Axes, values: np.ndarray, colour_map: str, limits: tuple[float, float]
) -> None:
    edges = (np.arange(size + 1) - 0.5 for size in reversed(values.shape))
    mesh = panel.pcolormesh(*edges, values, cmap=colour_map, vmin=limits[0], vmax=limits[1])
    is_dark = mesh.to_rgba(values)[..., :3].mean(-1) < 0.55
    for (y, x), value in np.ndenumerate(values):
        if np.isfinite(value):
            text = f"{value:z.1f}" if abs(value) < 99.95 else f"{value:.0f}"
            panel.text(x, y, text, c="white" if is_dark[y, x] else "k", ha="center", va="center")
