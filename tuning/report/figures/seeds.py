"""The figure of every run's final scores."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..arms import Arm
from .canvas import LINE_HEIGHT, PanelGrid, measure_margin, wrap_settings

_MAX_LABEL_WIDTH = 2.0
# A narrower x range would magnify noise, and need longer tick labels.
_MIN_X_RANGE = 1.0


def plot_seed_scores(arms: Sequence[Arm], metric_titles: Mapping[str, str]) -> list[Figure]:
    """Plot one panel per metric, with a dot for each run and a bar for each arm's mean."""
    seeds = sorted({run.seed for arm in arms for run in arm.runs})
    labels = {arm: wrap_settings(arm.name, _MAX_LABEL_WIDTH) for arm in arms}
    row_height = 0.06 + LINE_HEIGHT * max(label.count("\n") + 1 for label in labels.values())
    left = measure_margin([*labels.values()])
    grid = PanelGrid(len(metric_titles), 1.0, left=left, gap=0.25, x_label="final score in %")
    for batch in grid.split_rows(arms, row_height):
        panels = grid.add_panels(row_height * len(batch))
        for panel, (metric, title) in zip(panels, metric_titles.items(), strict=True):
            _plot_metric(panel, batch, metric, seeds)
            values = [value for arm in arms for value in arm.get_values_by_seed(metric).values()]
            low, high = min(values), max(values)
            padding = max(0.1 * (high - low), (_MIN_X_RANGE - (high - low)) / 2)
            panel.set(xlim=(low - padding, high + padding), title=title)
            panel.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        grid.label_rows(panels, [labels[arm] for arm in batch])
    return grid.figures


def _plot_metric(panel: Axes, arms: Sequence[Arm], metric: str, seeds: list[int]) -> None:
    panel.hlines(range(len(arms)), 0, 1, "0.92", transform=panel.get_yaxis_transform(), zorder=0)
    dots = [
        (value, row, f"C{seeds.index(seed)}")
        for row, arm in enumerate(arms)
        for seed, value in arm.get_values_by_seed(metric).items()
    ]
    if dots:
        values, rows, colours = zip(*dots, strict=True)
        panel.scatter(values, rows, 16, list(colours), alpha=0.8, linewidths=0)
        means = {row: arms[row].compute_mean(metric) or 0 for row in rows}
        panel.scatter(list(means.values()), list(means), 110, "black", marker="|")
