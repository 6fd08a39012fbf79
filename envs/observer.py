"""The observations and rewards of one stage."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..trainers.data.frames import Frames
from ..trainers.methods.parts.class_balance import compute_logit_adjustment
from ..trainers.step import StepResult
from ..trainers.training.trainer import Trainer
from .config import EnvConfig
from .measure import STATE_COLUMNS, evaluate_measure
from .observation.layout import LOG_UNIT, Column
from .observation.probe import Candidates, Probe
from .observation.state import SemanticState
from .rewards import REWARDS, OracleIou

_INITIAL_CROP_COUNT = 16
_DEFAULT_LOGIT_ADJUSTMENT = 0.5


class Observer:
    """A stage's state, probe and reward. Call `begin_stage` or `load_state_dict` first."""

    def __init__(
        self, config: EnvConfig, trainer: Trainer, oracle_splits: Mapping[str, Frames]
    ) -> None:
        self.config = config
        self.trainer = trainer
        self.state = SemanticState(trainer.student, trainer.data.class_pixels, config.state_decay)
        self.default_logit_offsets = _compute_default_logit_offsets(trainer)
        self.reward = REWARDS.get_class(config.reward.name)(config.reward, trainer)
        if isinstance(self.reward, OracleIou) and not trainer.finished:
            names = config.schedule[trainer.stage_index]
            self.reward.attach_splits([oracle_splits[name] for name in names])
        self.columns = [
            STATE_COLUMNS.get_class(settings.name)(settings, trainer)
            for settings in config.state_columns
        ]
        self.column_values = np.zeros((len(self.columns), trainer.student.classes), np.float32)

    def begin_stage(self) -> StepResult:
        """Initialise the state and the probe without training. Return the last forward pass."""
        candidates = []
        for step_index in range(max(1, _INITIAL_CROP_COUNT // self.config.batch_size)):
            self.state.record_step(result := self.trainer.forward_only(step_index))
            candidates.append(Candidates.from_result(result))
        self.probe = Probe.from_candidates(self.trainer, candidates)
        self._measure_columns()
        return result

    def record_step(self, result: StepResult) -> None:
        self.state.record_step(result)
        for measure in (self.reward, *self.columns):
            measure.update(result)

    def end_decision(self) -> np.ndarray:
        """Update the probe scores and custom columns, and return the per-class reward."""
        self._measure_columns()
        return evaluate_measure(self.reward, self.get_observation())

    def get_observation(self) -> np.ndarray:
        trainer, config, shape = self.trainer, self.config, (self.state.class_count,)
        stage_progress = 1.0 if trainer.finished else trainer.stage_step / trainer.stage_step_count
        run_progress = (trainer.step - config.source_steps) / sum(config.stage_steps)
        columns = {
            Column.STAGE_PROGRESS: torch.full(shape, stage_progress),
            Column.RUN_PROGRESS: torch.full(shape, run_progress),
            Column.MISSING_OFFSET: self.default_logit_offsets / LOG_UNIT,
        }
        rows = self.state.build_observation(self.probe.scores, columns)
        return np.hstack([rows[:, : len(Column)], self.column_values.T, rows[:, len(Column) :]])

    def _measure_columns(self) -> None:
        self.probe.update_scores(
            math.ceil(self.trainer.stage_step / self.config.steps_per_decision)
        )
        for index, column in enumerate(self.columns):
            self.column_values[index] = evaluate_measure(column, self.get_observation())

    def state_dict(self) -> dict[str, Any]:
        return {
            "state": self.state.state_dict(),
            "probe": dict(self.probe.state),
            "measures": [measure.state_dict() for measure in (self.reward, *self.columns)],
            "own_columns": torch.tensor(self.column_values),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state.load_state_dict(state["state"])
        self.probe = Probe(self.trainer, state["probe"])
        # Format 1 has a stateless reward and no custom columns.
        if "measures" in state:
            for measure, saved in zip((self.reward, *self.columns), state["measures"], strict=True):
                measure.load_state_dict(saved)
            self.column_values = state["own_columns"].numpy().copy()


def _compute_default_logit_offsets(trainer: Trainer) -> torch.Tensor:
    pixel_counts = trainer.data.class_pixels.sum(0)
    frequencies = pixel_counts / max(1, pixel_counts.sum())
    strength = 0 if trainer.method.logit_offsets.any() else _DEFAULT_LOGIT_ADJUSTMENT
    return torch.tensor(compute_logit_adjustment(frequencies, strength)).float()
