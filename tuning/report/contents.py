"""Every table and figure of a report, by file name."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from . import by_class, summaries
from .arms import Arm
from .by_class import ACTION_TITLES, ALL_CLASSES, ALL_DOMAINS, pivot_frame, to_table
from .comparison import Comparison
from .csv_tables import to_csv
from .figures.canvas import COLOURS, RenderedFigure, render_figures
from .figures.classes import plot_action_means, plot_class_differences
from .figures.curves import plot_class_curves, plot_overview_curves
from .figures.seeds import plot_seed_scores
from .latex import to_latex
from .learning_curves import compute_learning_curves
from .tables import Cell, Estimate, Table, split_evenly
from .verdicts import build_run_verdict_table

FIGURE_DIRECTORY = "figures"
_MAX_DETAILED_ARMS = 12
_MAX_LISTED_ARMS = 60
_SEED_METRICS = "mean_miou", "forgetting", "worst_class_iou", "box_miou", "label_free_score"
_CURVE_FILES = {"IoU": "class-iou", "reward": "class-reward", "forgetting": "class-forgetting"}
_ACTION_FILES = {"rank": "ranks", "logit_offsets": "logit-offsets", "loss_weights": "loss-weights"}


class FigureGroup(NamedTuple):
    """The consecutive figures of one type that show the same arms or effects."""

    title: str
    figures: dict[str, RenderedFigure]
    """By file name, without the extension."""


class ReportContents:
    """The report's data and figures. For a large sweep, figures show only the best arms."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.listed_arms = comparison.select_top_arms(_MAX_LISTED_ARMS)
        self.detailed_arms = comparison.select_top_arms(_MAX_DETAILED_ARMS)
        arms, effects = comparison.arms, [effect.mean for effect in comparison.effects]
        scores = by_class.collect_class_scores(arms, comparison.metric_titles["unadapted_miou"])
        self.class_means = by_class.compute_class_means(scores)
        contrasts = comparison.list_baseline_contrasts(arms)
        self.class_differences = by_class.compute_class_differences(scores, contrasts)
        self.class_differences.insert(1, "baseline", self.listed_arms[0].name if arms else "")
        self.class_effects = by_class.compute_class_differences(scores, effects)
        self.action_means = by_class.compute_action_means(arms)
        self.curves = compute_learning_curves(self.detailed_arms)
        self.summary_table = summaries.build_summary_table(comparison, self.listed_arms)
        self.difference_table = summaries.build_difference_table(comparison, self.listed_arms)
        self.effect_table = summaries.build_effect_table(comparison, _MAX_LISTED_ARMS)
        self.figure_groups: dict[str, list[FigureGroup]] = defaultdict(list)
        if arms:
            self._render_figures()

    def build_class_table(self, arms: Sequence[Arm]) -> Table:
        """Tabulate the final IoU with one row per arm and one column per class."""
        means = _select_rows(self.class_means[self.class_means["weather"] == ALL_DOMAINS], arms)
        iou, deviations = (
            pivot_frame(means, "settings", "class", column)
            for column in ("final IoU", by_class.CLASS_DEVIATION)
        )
        rows: list[list[Cell]] = [
            [name, *map(_to_estimate, iou.loc[name], deviations.loc[name], strict=True)]
            for name in iou.index
        ]
        header = ["settings", *("mean" if name == ALL_CLASSES else name for name in iou.columns)]
        return Table("Final IoU in % of each class, mean over targets and seeds", header, rows)

    def render_files(self) -> dict[str, str | bytes]:
        comparison, arms = self.comparison, self.comparison.arms
        tables = {
            "runs": summaries.build_run_table(comparison),
            "summary": summaries.build_summary_table(comparison, arms),
            "differences": summaries.build_numeric_difference_table(comparison),
            "effects": summaries.build_numeric_effect_table(comparison),
            "pairs": summaries.build_pair_table(comparison, self.listed_arms),
            "stages": summaries.build_all_stages_table(comparison),
            "verdicts": build_run_verdict_table(comparison.study),
            "class-summary": self.build_class_table(arms),
            "classes": to_table("", self.class_means),
            "class-differences": to_table("", self.class_differences),
            "class-effects": to_table(
                "", self.class_effects.rename(columns={"settings": "effect"})
            ),
            "ranks": to_table("", self.action_means),
            "curves": to_table("", self.curves),
        }
        files: dict[str, str | bytes] = {f"{name}.csv": to_csv(tables[name]) for name in tables}
        files["tables.tex"] = self._render_latex()
        for group in (group for groups in self.figure_groups.values() for group in groups):
            for name, figure in group.figures.items():
                for extension, content in figure._asdict().items():
                    files[f"{FIGURE_DIRECTORY}/{name}.{extension}"] = content
        return files

    def _render_latex(self) -> str:
        deviation, bold = ", with standard deviations", "; bold if the interval excludes zero"
        tables = {
            "summary": (self.summary_table.drop_empty_columns(), deviation),
            "effects": (self.effect_table, bold),
            "differences": (self.difference_table, bold),
            "classes": (self.build_class_table(self.listed_arms), deviation),
        }
        # The directory's name keeps the labels of two sweeps in one document distinct.
        prefix = "-".join(re.findall("[A-Za-z0-9]+", self.comparison.study.path.name))
        return to_latex(
            {
                f"tab:{prefix}-{name}": table._replace(title=table.title + legend)
                for name, (table, legend) in tables.items()
                if table.rows
            }
        )

    def _render_figures(self) -> None:
        comparison, arms = self.comparison, self.listed_arms
        metrics = [m for m in _SEED_METRICS if any(arm.get_values_by_seed(m) for arm in arms)]
        if metrics and len(comparison.study.finished) > 1:
            titles = {metric: comparison.metric_titles[metric] for metric in metrics}
            self._add_figures("seeds", [], plot_seed_scores, arms, titles)
        effect_names = [effect.mean.name for effect in comparison.effects[:_MAX_DETAILED_ARMS]]
        for names in split_evenly(effect_names, len(COLOURS) - 1):
            rows = self.class_effects[self.class_effects["settings"].isin(names)]
            labels = "zero: no effect", "effect on the final IoU"
            self._add_figures("effects", names, plot_class_differences, rows, names, *labels)
        baseline, *challengers = self.detailed_arms
        for group in split_evenly(challengers, len(COLOURS) - 1) or [()]:
            self._render_arm_group(baseline, group)
        means = _select_rows(self.action_means, self.detailed_arms)
        for field, name in _ACTION_FILES.items():
            rows = means.dropna(subset=ACTION_TITLES[field])
            self._add_figures(name, [], plot_action_means, rows, field)

    def _render_arm_group(self, baseline: Arm, challengers: Sequence[Arm]) -> None:
        arms, names = [baseline, *challengers], [arm.name for arm in challengers]
        curves, rows = _select_rows(self.curves, arms), _select_rows(self.class_differences, arms)
        labels = f"zero: {baseline.name}", "final IoU minus the baseline's"
        self._add_figures("gains", names, plot_class_differences, rows, names, *labels)
        self._add_figures("curves", names, plot_overview_curves, curves, arms)
        for metric, name in _CURVE_FILES.items():
            rows = curves[curves["measure"] == metric]
            self._add_figures(name, names, plot_class_curves, rows, arms, metric)

    def _add_figures(
        self,
        stem: str,
        legend: Sequence[str],
        plot: Callable[..., list[Figure]],
        data: pd.DataFrame | Sequence[Arm],
        *arguments: Any,
    ) -> None:
        """Plot `data` unless it is empty. Files are named `stem`, `stem`-2 and so on."""
        if len(data):
            groups = self.figure_groups[stem]
            first_number = 1 + sum(len(group.figures) for group in groups)
            numbered = enumerate(render_figures(plot, data, *arguments), first_number)
            figures = {stem if n == 1 else f"{stem}-{n}": figure for n, figure in numbered}
            groups.append(FigureGroup("; ".join(legend), figures))


def _to_estimate(mean: float, deviation: float) -> Estimate | None:
    return None if pd.isna(mean) else Estimate(mean, None if pd.isna(deviation) else deviation)


def _select_rows(frame: pd.DataFrame, arms: Sequence[Arm]) -> pd.DataFrame:
    return frame[frame["settings"].isin([arm.name for arm in arms])]
