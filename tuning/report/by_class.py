"""Scores, differences and agent actions by arm, domain and class."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..tracking.scores import Scores, compute_drop
from .arms import Arm
from .effects import Contrast
from .intervals import compute_margin
from .tables import Table

ALL_DOMAINS, ALL_CLASSES = "all weathers", "all classes"
ACTION_TITLES = {
    "rank": "mean rank",
    "pasted": "share of crops pasted into",
    "logit_offsets": "mean logit offset",
    "loss_weights": "mean loss weight",
}
CLASS_DEVIATION = "final IoU's standard deviation"
_GROUP_KEYS = ["settings", "weather", "class"]


def collect_class_scores(arms: Sequence[Arm], initial_title: str) -> pd.DataFrame:
    """Return one row for each run, domain and class that has a final IoU."""
    rows = [
        (run.seed, arm.name, *row)
        for arm in arms
        for run in arm.runs
        for row in _iterate_class_rows(run.scores)
    ]
    metrics = [f"{initial_title} IoU", "final IoU", "forgetting"]
    frame = pd.DataFrame(rows, columns=["seed", *_GROUP_KEYS, *metrics])
    return frame.astype(dict.fromkeys(metrics, float)).dropna(subset="final IoU")


def compute_class_means(scores: pd.DataFrame) -> pd.DataFrame:
    groups = scores.drop(columns="seed").groupby(_GROUP_KEYS, sort=False)
    spread = {"seeds": groups.size(), CLASS_DEVIATION: groups["final IoU"].std()}
    return groups.mean().assign(**spread).reset_index()


def compute_class_differences(scores: pd.DataFrame, contrasts: Sequence[Contrast]) -> pd.DataFrame:
    """Compute `Contrast.compute_difference` for the final IoU of every domain and class."""
    links = pd.DataFrame(
        [(c.name, len(c.pairs), arm.name, other.name) for c in contrasts for arm, other in c.pairs],
        columns=["settings", "arm count", "arm", "reference"],
    ).astype({"arm": str, "reference": str})
    keys = ["seed", "weather", "class"]
    iou = scores[["settings", *keys, "final IoU"]]
    paired = links.merge(iou.set_axis(["arm", *keys, "IoU"], axis=1)).merge(
        iou.set_axis(["reference", *keys, "reference IoU"], axis=1)
    )
    paired["difference"] = paired["IoU"] - paired["reference IoU"]
    is_complete = paired.groupby(["settings", *keys]).transform("size") == paired["arm count"]
    by_seed = paired[is_complete].groupby(["settings", *keys], sort=False)["difference"].mean()
    groups = by_seed.groupby(_GROUP_KEYS, sort=False)
    margin = compute_margin(groups.std(), groups.size())
    columns = {"pairs": groups.size(), "difference": groups.mean(), "95% margin": margin}
    return pd.DataFrame(columns).reset_index()


def compute_action_means(arms: Sequence[Arm]) -> pd.DataFrame:
    """Average each field of `ACTION_TITLES` over a stage's decisions and an arm's seeds."""
    rows = []
    for arm in arms:
        means = np.stack([_compute_stage_means(arm, field) for field in ACTION_TITLES], -1)
        rows += [
            (arm.name, stage_name, class_name, *means[stage_index, class_index])
            for stage_index, stage_name in enumerate(arm.runs[0].stage_names)
            for class_index, class_name in enumerate(arm.runs[0].scores.classes)
        ]
    return pd.DataFrame(rows, columns=[*_GROUP_KEYS, *ACTION_TITLES.values()])


def pivot_frame(frame: pd.DataFrame, index: str, columns: str, values: str) -> pd.DataFrame:
    """Pivot `frame`, keeping the labels in order of first appearance, with the totals last."""

    def sort_labels(column: str) -> list[str]:
        return sorted(frame[column].unique(), key=lambda name: name in (ALL_DOMAINS, ALL_CLASSES))

    cells = frame.groupby([index, columns])[values].mean().unstack()
    return cells.reindex(index=sort_labels(index), columns=sort_labels(columns))


def to_table(title: str, frame: pd.DataFrame) -> Table:
    cells = frame.astype(object).where(frame.notna(), None)
    return Table(title, list(map(str, frame.columns)), cells.to_numpy().tolist())


def _iterate_class_rows(scores: Scores) -> Iterator[tuple[Any, ...]]:
    names = [*scores.classes, ALL_CLASSES]
    for domain_index, domain in enumerate(scores.domains):
        if not (scores.iou[0][domain_index] and scores.iou[-1][domain_index]):
            continue
        stage_index = scores.stage_by_domain.get(domain_index)
        for class_index, name in zip([*range(len(scores.classes)), None], names, strict=True):
            series = scores.get_series(domain_index, class_index)
            drop = None if stage_index is None else compute_drop(series, stage_index)
            yield domain, name, series[0], series[-1], drop
    first, last = ([*scores.compute_class_iou(i), scores.compute_mean_miou(i)] for i in (0, -1))
    forgetting = [*scores.compute_class_forgetting(), scores.compute_forgetting()]
    for row in zip(names, first, last, forgetting, strict=True):
        yield ALL_DOMAINS, *row


def _compute_stage_means(arm: Arm, field: str) -> np.ndarray:
    """Return the means (stages, classes) of `field`, with NaN where no run of `arm` set it."""
    sums = np.zeros((len(arm.runs[0].stage_names), len(arm.runs[0].scores.classes)))
    counts = np.zeros_like(sums)
    for run in arm.runs:
        if field in run.decisions:
            stage_indices = np.searchsorted(run.stage_starts, run.decisions["step"]) - 1
            in_stage = (stage_indices == np.arange(len(sums))[:, None]).astype(float)
            sums += in_stage @ np.nan_to_num(run.decisions[field])
            counts += in_stage @ np.isfinite(run.decisions[field])
    return sums / np.where(counts, counts, np.nan)
