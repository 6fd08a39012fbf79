"""The reward from the labels that a run is scored on, for debugging an agent."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pydantic import PositiveInt

from ...trainers.core.registry import Choice
from ...trainers.data.frames import Frames, select_evenly_spaced
from ...trainers.inference.evaluation import evaluate_predictor
from ...trainers.inference.metrics import compute_optional_mean
from ...trainers.inference.predictor import Predictor
from .base import Reward


class OracleIouSettings(Choice):
    frames: PositiveInt = 16
    """The maximum number of evenly spaced frames of each target's `val`."""


class OracleIou(Reward):
    """The student's IoU, from 0 to 1, on the `val` frames of the stage's targets."""

    settings: OracleIouSettings
    bounds = 0, 1
    excluded_attributes = ("_splits",)

    def attach_splits(self, splits: Sequence[Frames]) -> None:
        self._splits = [
            replace(split, entries=[split.entries[index] for index in indices])
            for split in splits
            for indices in [select_evenly_spaced(split, self.settings.frames)]
        ]

    def measure(self, observation: np.ndarray) -> np.ndarray:
        predictor = Predictor(self.trainer.student)
        scores = [evaluate_predictor(predictor, split) for split in self._splits]
        # A class that is absent from the labels gets a constant 0.
        means = [compute_optional_mean(column) or 0 for column in zip(*scores, strict=True)]
        return np.divide(means, 100)
