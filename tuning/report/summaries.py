"""The tables that compare the final metrics of runs and arms."""

from collections.abc import Iterable, Sequence
from itertools import combinations

from .arms import Arm
from .comparison import OUTCOMES, Comparison
from .effects import Contrast
from .intervals import Difference
from .records import Study
from .stages import BOX_COLUMNS, STAGE_COLUMNS, build_stage_table
from .tables import Cell, Table

_SUMMARY_METRICS = (
    *("mean_miou", "worst_class_iou", "forgetting", "box_miou", "box_forgetting"),
    *("unadapted_miou", "label_free_score", "labelled_score"),
)
_NUMERIC_COLUMNS = "measure", "pairs", "difference", "95% margin", "seeds to settle"
_MAX_CONDITIONAL_EFFECTS = 4


def build_summary_table(comparison: Comparison, arms: Sequence[Arm]) -> Table:
    titles = comparison.metric_titles
    columns = _get_domain_columns(comparison)
    columns |= {metric: titles[metric] for metric in _SUMMARY_METRICS if metric in titles}
    rows: list[list[Cell]] = [
        [arm.name, len(arm.runs), *map(arm.compute_estimate, columns)] for arm in arms
    ]
    title = _format_title("Final scores in %, mean over seeds", comparison.study)
    return Table(title, ["settings", "seeds", *columns.values()], rows)


def build_difference_table(comparison: Comparison, arms: Sequence[Arm]) -> Table:
    """Tabulate each arm's paired difference from the baseline, as intervals and in words."""
    title = f"Against {comparison.baseline and comparison.baseline.name}"
    return _tabulate_contrasts(comparison, comparison.list_baseline_contrasts(arms), title)


def build_effect_table(comparison: Comparison, max_count: int) -> Table:
    """Tabulate the first `max_count` effects, each with its conditional effects if they are few."""
    contrasts = []
    for effect in comparison.effects[:max_count]:
        is_short = len(effect.conditional) <= _MAX_CONDITIONAL_EFFECTS
        contrasts += [effect.mean, *(effect.conditional if is_short else ())]
    title = "Each swept value's own effect, averaged over the other keys or at the given values"
    return _tabulate_contrasts(comparison, contrasts, title)


def build_numeric_effect_table(comparison: Comparison) -> Table:
    """Tabulate all mean and conditional effects as numbers, with one row per effect and metric."""
    contrasts = (c for effect in comparison.effects for c in (effect.mean, *effect.conditional))
    rows: list[list[Cell]] = [
        [contrast.name, title, *_list_numbers(contrast.compute_difference(metric))]
        for contrast in contrasts
        for metric, title in comparison.metric_titles.items()
    ]
    return Table("", ["effect", *_NUMERIC_COLUMNS], rows)


def build_numeric_difference_table(comparison: Comparison) -> Table:
    """Tabulate the differences from the baseline as numbers, with one row per arm and metric."""
    pairs = [(arm, comparison.baseline) for arm in comparison.challengers if comparison.baseline]
    return _tabulate_differences(comparison, pairs, comparison.metric_titles)


def build_pair_table(comparison: Comparison, arms: Sequence[Arm]) -> Table:
    pairs = [(later, earlier) for earlier, later in combinations(arms, 2)]
    return _tabulate_differences(comparison, pairs, comparison.compared_metrics)


def build_run_table(comparison: Comparison) -> Table:
    """Tabulate every run. The metric cells of an unfinished run are empty."""
    study, keys = comparison.study, comparison.study.manifest.keys
    columns = _get_domain_columns(comparison) | comparison.metric_titles
    rows: list[list[Cell]] = [
        [
            *(run.name, run.status, *(run.settings.get(key, "") for key in keys)),
            *map(run.metrics.get, columns),
            run.verdict.direction if run.verdict else "",
            run.directory.read_reason() if run.status != "finished" else "",
            "oracle" if run.is_oracle else "",
        ]
        for run in study.records
    ]
    header = ["run", "status", *keys, *columns.values(), "verdict", "why", "oracle"]
    return Table(_format_title("Every run", study), header, rows)


def build_all_stages_table(comparison: Comparison) -> Table:
    """Concatenate the stage tables of all arms."""
    columns = STAGE_COLUMNS + BOX_COLUMNS * ("box_miou" in comparison.metric_titles)
    rows: list[list[Cell]] = []
    for arm in comparison.arms:
        domains = arm.runs[0].scores.domains
        for stage, *cells in build_stage_table("", arm.runs).rows:
            miou = dict(zip(domains, cells, strict=False))
            totals = dict(zip(columns, cells[len(domains) :], strict=False))
            rows.append([arm.name, stage, *map(miou.get, comparison.domains)])
            rows[-1] += map(totals.get, columns)
    return Table("", ["settings", "stage", *comparison.domains, *columns], rows)


def build_unfinished_table(study: Study) -> Table:
    rows: list[list[Cell]] = [[run.name, run.describe_status()] for run in study.unfinished]
    return Table("Not in the comparison", ["run", "status"], rows)


def _tabulate_contrasts(comparison: Comparison, contrasts: Sequence[Contrast], title: str) -> Table:
    metrics = comparison.compared_metrics
    rows: list[list[Cell]] = []
    for contrast in contrasts:
        differences = [contrast.compute_difference(metric) for metric in metrics]
        rows.append([contrast.name, differences[0].pair_count])
        for metric, difference in zip(metrics, differences, strict=True):
            rows[-1] += [difference, difference.describe_outcome(*OUTCOMES[metric])]
    first_title, *other_titles = map(comparison.metric_titles.__getitem__, metrics)
    header = ["settings", "pairs", first_title, "verdict"]
    header += [name for other in other_titles for name in (other, f"verdict on {other}")]
    title = _format_title(f"{title}, paired by seed, with 95% intervals", comparison.study)
    return Table(title, header, rows)


def _tabulate_differences(
    comparison: Comparison, pairs: Sequence[tuple[Arm, Arm]], metrics: Iterable[str]
) -> Table:
    rows: list[list[Cell]] = []
    for arm, baseline in pairs:
        for metric in metrics:
            names = arm.name, baseline.name, comparison.metric_titles[metric]
            rows.append([*names, *_list_numbers(arm.compute_difference(baseline, metric))])
    return Table("", ["settings", "baseline", *_NUMERIC_COLUMNS], rows)


def _list_numbers(difference: Difference) -> list[Cell]:
    return [*difference, difference.required_seed_count]


def _get_domain_columns(comparison: Comparison) -> dict[str, str]:
    return {f"miou/{domain}": domain for domain in comparison.domains}


def _format_title(title: str, study: Study) -> str:
    suffix = " (oracle: target labels selected these runs)"
    return title + suffix if study.has_oracle_objective else title
