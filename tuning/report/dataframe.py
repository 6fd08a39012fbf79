"""Results as a pandas DataFrame."""

from pathlib import Path
from typing import Any

import pandas as pd

from ...trainers.core.uris import format_location, get_remote_path, resolve_location
from .comparison import METRIC_TITLES
from .records import RunRecord, read_study

_DEFAULT_KEYS = "model", "method", "retention", "agent", "seed"


def load_results(folder: str | Path) -> pd.DataFrame:
    """Return one row per run in the run or sweep directory `folder`. Unfinished runs score NaN."""
    study = read_study(resolve_location(folder))
    keys = list(dict.fromkeys([*study.manifest.keys, *_DEFAULT_KEYS]))
    frame = pd.DataFrame([_build_row(run, keys) for run in study.records])
    fixed_columns = ["run", "status", *keys, *METRIC_TITLES, "verdict", "label_free_verdict"]
    fixed_columns.append("oracle")
    score_columns = [name for name in frame.columns if name not in (*fixed_columns, "folder")]
    frame = frame.reindex(columns=[*fixed_columns, *score_columns, "folder"])
    return frame.astype(dict.fromkeys([*METRIC_TITLES, *score_columns], float))


def _build_row(run: RunRecord, keys: list[str]) -> dict[str, Any]:
    path = run.directory.path
    location = format_location(path) if get_remote_path(path) else path
    row: dict[str, Any] = {"run": run.name, "status": run.status, "folder": location}
    row |= {key: run.get_setting(key) for key in keys} | run.metrics
    row["verdict"] = run.verdict.direction if run.verdict else None
    row["label_free_verdict"] = run.verdict.label_free_direction if run.verdict else None
    row["oracle"] = run.is_oracle
    if run.metrics:
        class_scores = zip(run.scores.classes, run.scores.compute_class_iou(), strict=True)
        row |= {f"iou/{name}": iou for name, iou in class_scores}
    return row
