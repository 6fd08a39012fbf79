"""The sentences that open a report: the best setting, and its lead over the other arms."""

from .arms import Arm
from .comparison import OUTCOMES, Comparison
from .setting_schedule import describe_population
from .tables import format_cell


def build_headline(comparison: Comparison) -> list[str]:
    metric = comparison.compared_metrics[0]
    if not (ranking := comparison.rank_arms(metric)):
        return [text] if (text := comparison.selection.text) else []
    best, baseline = ranking[0], comparison.baseline
    scores, title = _format_scores(comparison, best), comparison.metric_titles[metric]
    lines = [f"Best setting by {title}: {best.name}, with {scores}."]
    if len(ranking) == 1:
        lines = [f"{best.name}: {scores}."]
    for index, arm in enumerate(ranking[1:]):
        is_baseline = baseline and arm.name == baseline.name
        if is_baseline or index == 0:
            role = "baseline" if is_baseline else "runner-up"
            difference = best.compute_difference(arm, metric)
            outcome = difference.describe_outcome(*OUTCOMES[metric])
            lines.append(f"Against the {role}, {arm.name}: {difference}, {outcome}.")
    lines += comparison.selection.text, comparison.describe_common_seeds(ranking)
    return [*filter(None, lines), *describe_population(comparison)]


def _format_scores(comparison: Comparison, arm: Arm) -> str:
    titles = comparison.metric_titles
    metrics = (m for m in comparison.compared_metrics if arm.get_values_by_seed(m))
    text = ", ".join(f"{titles[m]} {format_cell(arm.compute_mean(m))}" for m in metrics)
    if (initial_miou := arm.compute_mean("unadapted_miou")) is None:
        return text
    return f"{text} ({titles['unadapted_miou']}: mean mIoU {format_cell(initial_miou)})"
