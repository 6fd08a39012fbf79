"""The base class of rewards and state columns: one value per class after each decision."""

from typing import ClassVar

import numpy as np

from ..trainers.core.errors import DivergedError, InputError
from ..trainers.core.registry import Choice, Registry
from ..trainers.core.stateful import Stateful
from ..trainers.step import StepResult
from ..trainers.training.trainer import Trainer

UNBOUNDED = float(np.finfo(np.float32).min), float(np.finfo(np.float32).max)


class ClassMeasure(Stateful):
    """A per-class signal, instantiated once per stage. `trainer` holds no `val` labels."""

    settings: Choice
    bounds: ClassVar[tuple[float, float]] = UNBOUNDED
    excluded_attributes: ClassVar[tuple[str, ...]] = "settings", "trainer"

    def __init__(self, settings: Choice, trainer: Trainer) -> None:
        self.settings = settings
        self.trainer = trainer

    def update(self, result: StepResult) -> None:
        """Record the `result` of one training step."""

    def measure(self, observation: np.ndarray) -> np.ndarray:
        """Return the current values (C,). `observation` has one row per class; see `Column`."""
        raise NotImplementedError


class StateColumn(ClassMeasure):
    """A custom column of the observation."""


STATE_COLUMNS = Registry("state column", StateColumn, {})


def evaluate_measure(measure: ClassMeasure, observation: np.ndarray) -> np.ndarray:
    """Call `measure` on a copy of `observation`, and validate the result's shape and values."""
    values, name = np.array(measure.measure(observation.copy()), np.float32), measure.settings.name
    if values.shape != (len(observation),):
        raise InputError(
            f"'{name}': measure() must return one value for each of {len(observation)} classes, "
            f"not an array of shape {values.shape}"
        )
    if not np.isfinite(values).all():
        raise DivergedError(f"'{name}': measure() returned values that are not finite: {values}")
    return values
