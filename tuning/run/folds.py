"""Cross-validation: one cached run for each fold of the `labelled` frames, which it then scores."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...trainers.model import Model
from ..config import RunConfig
from ..storage.identity import RunIdentity
from ..storage.run_directory import RunDirectory, remove_directory
from ..verdict.held_out import HeldOutCounts, count_held_out_pixels
from .loop import Run

_COUNTS_FILE = "held_out.json"


class Fold(NamedTuple):
    config: RunConfig
    identity: RunIdentity
    directory: RunDirectory


class FoldRun(Run):
    """A run that scores only its fold, and saves the pixel counts instead of a model."""

    def execute(self) -> None:
        self.recorder.data = replace(self.scoring_data, source=None, targets={})
        super().execute()
        remove_directory(self.directory.checkpoint_directory)
        self.directory.output.remove_file(self.directory.unadapted_file)

    def _save_artifacts(self, model: Model) -> None:
        unadapted = self._load_unadapted_predictor(model)
        assert unadapted
        counts = count_held_out_pixels(unadapted, model.predictor, self.scoring_data.held_out)
        content = json.dumps({name: array.tolist() for name, array in counts.items()})
        self.directory.output.write_file(_COUNTS_FILE, content)


def list_fold_configs(config: RunConfig) -> list[RunConfig]:
    """Return the config of each fold; none without `labelled_folds`, or if `config` is a fold's."""
    configs = []
    for index in range(config.labelled_folds or 0) if config.labelled_fold is None else ():
        update: dict[str, object] = {
            "labelled_folds": config.labelled_folds,
            "labelled_fold": index,
        }
        if isinstance(config.guide, RunConfig):
            update["guide"] = config.guide.model_copy(update=update)
        configs.append(config.model_copy(update=update))
    return configs


def plan_folds(config: RunConfig, identity: RunIdentity, cache_directory: Path) -> list[Fold]:
    folds = []
    for fold_config in list_fold_configs(config):
        fold_identity = RunIdentity.from_config(fold_config, identity.fingerprints)
        directory = RunDirectory(cache_directory / "folds" / fold_identity.key)
        folds.append(Fold(fold_config, fold_identity, directory))
    return folds


def read_fold_counts(folds: Sequence[Fold]) -> HeldOutCounts:
    """Concatenate the frames of the finished `folds`."""
    rows: dict[str, list] = defaultdict(list)
    for fold in folds:
        for name, counts in json.loads((fold.directory.path / _COUNTS_FILE).read_bytes()).items():
            rows[name] += counts
    return {name: np.array(counts) for name, counts in rows.items()}
