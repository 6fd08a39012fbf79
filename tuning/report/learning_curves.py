"""Scores and rewards by training step, aggregated over seeds."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from .arms import Arm
from .by_class import ALL_CLASSES, ALL_DOMAINS
from .records import RunRecord

Point = tuple[str, str, str, int, float | None]
"""The metric, domain, class, step and value."""

_GROUP_KEYS = ["settings", "measure", "weather", "class", "step"]
_REWARD_POINTS_PER_STAGE = 10


def compute_learning_curves(arms: Sequence[Arm]) -> pd.DataFrame:
    """Return the mean, minimum and maximum over seeds, at the steps that all seeds have."""
    rows = [
        (arm.name, *point)
        for arm in arms
        for run in arm.runs
        for point in (*_iterate_scores(run), *_iterate_rewards(run))
    ]
    points = pd.DataFrame(rows, columns=[*_GROUP_KEYS, "value"]).astype({"value": float}).dropna()
    groups = points.groupby(_GROUP_KEYS, sort=False)["value"]
    curves = groups.agg(seeds="size", mean="mean", lowest="min", highest="max").reset_index()
    # `eval_every` may differ between seeds, and a mean over a subset would be discontinuous.
    seed_counts = {arm.name: len(arm.runs) for arm in arms}
    return curves[curves["seeds"] == curves["settings"].map(seed_counts)]


def _iterate_scores(run: RunRecord) -> Iterator[Point]:
    names = [*run.scores.classes, ALL_CLASSES]
    for step, scores in run.scores.get_history(run.stage_starts).items():
        metrics = {
            "IoU": [*scores.compute_class_iou(), scores.compute_mean_miou()],
            "forgetting": [*scores.compute_class_forgetting(), scores.compute_forgetting()],
        }
        for metric, values in metrics.items():
            for name, value in zip(names, values, strict=True):
                yield metric, ALL_DOMAINS, name, step, value
        for domain, miou in zip(scores.domains, scores.miou[-1], strict=True):
            yield "IoU", domain, ALL_CLASSES, step, miou


def _iterate_rewards(run: RunRecord) -> Iterator[Point]:
    """Yield the mean rewards of consecutive decisions within a stage, at each bin's last step."""
    if "reward" not in run.decisions:
        return
    steps, names = run.decisions["step"], [*run.scores.classes, ALL_CLASSES]
    stage_indices = np.searchsorted(run.stage_starts, steps)
    for stage_index in np.unique(stage_indices):
        decisions = np.flatnonzero(stage_indices == stage_index)
        for indices in np.array_split(decisions, min(len(decisions), _REWARD_POINTS_PER_STAGE)):
            rewards = run.decisions["reward"][indices].mean(0).tolist()
            for name, value in zip(names, [*rewards, sum(rewards) / len(rewards)], strict=True):
                yield "reward", ALL_DOMAINS, name, int(steps[indices[-1]]), value
