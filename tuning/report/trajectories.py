"""The decisions of every run as a pandas DataFrame."""

from pathlib import Path

import numpy as np
import pandas as pd

from ...trainers.core.uris import resolve_location
from ..tracking.trajectory import (
    OBSERVATION_COLUMNS,
    OUTCOME_COLUMNS,
    read_trajectory,
)
from .records import RunRecord, read_study


def load_trajectories(directory: str | Path) -> pd.DataFrame:
    """Return one row per run, decision and class of the run or sweep in `directory`.

    `step` is the step count after the decision, and the observation is the one that preceded it.
    """
    study = read_study(resolve_location(directory))
    keys = list(dict.fromkeys([*study.manifest.keys, "agent", "seed"]))
    # A swept `reward` would collide with the column of reward values.
    names = {key: f"{key}.name" if key in OUTCOME_COLUMNS else key for key in keys}
    frames = [
        _read_decisions(run).assign(
            run=run.name, oracle=run.is_oracle, **{names[k]: run.get_setting(k) for k in keys}
        )
        for run in study.records
        if len(run.decisions["step"])
    ]
    index_columns = ["run", *names.values(), "oracle", "stage", "step", "class"]
    columns = [*index_columns, *OUTCOME_COLUMNS, *OBSERVATION_COLUMNS]
    frame = pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()
    return frame.reindex(columns=list(dict.fromkeys([*columns, *frame.columns])))


def _read_decisions(run: RunRecord) -> pd.DataFrame:
    """Read the trajectory file. Steps of earlier releases have only the series in the results."""
    steps, classes = run.decisions["step"], run.scores.classes
    columns = [name for name in OUTCOME_COLUMNS if name in run.decisions]
    values = np.stack([run.decisions[name] for name in columns], -1)
    frame = _to_frame(steps, classes, values, columns)
    if (path := run.directory.trajectory_file).exists():
        steps, values, columns = read_trajectory(path)
        stored = _to_frame(steps, classes, values, columns).replace({"rank": {0: np.nan}})
        frame = pd.concat([frame[~frame["step"].isin(steps)], stored])
    stage_indices = np.searchsorted(run.stage_starts, frame["step"]) - 1
    return frame.assign(stage=np.array(run.stage_names)[stage_indices])


def _to_frame(
    steps: np.ndarray, classes: list[str], values: np.ndarray, columns: list[str]
) -> pd.DataFrame:
    # A custom column that is listed twice, with different settings, gets a numeric suffix.
    counts = [columns[:index].count(name) for index, name in enumerate(columns)]
    names = [f"{name}.{n}" if n else name for name, n in zip(columns, counts, strict=True)]
    index = pd.MultiIndex.from_product([steps, classes], names=["step", "class"])
    return pd.DataFrame(values.reshape(-1, len(names)), index, names).reset_index()
