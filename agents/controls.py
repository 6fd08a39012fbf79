"""Experimental controls: agents that attribute a curriculum's gain, and are not for deployment."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import numpy as np
from pydantic import NonNegativeInt

from ..envs import Action, Column, CurriculumEnv
from ..trainers.core.errors import InputError
from ..trainers.core.registry import Choice
from ..trainers.data.frames import Frames
from ..trainers.inference.predictor import Predictor
from .base import Agent
from .offsets import get_default_logit_offsets
from .oracle_labels import LabelledPixels

_CANDIDATE_COUNT = 64
_RANKING_FRAME_COUNT, _OFFSET_FRAME_COUNT = 8, 32


class FinishedRun(NamedTuple):
    agent: str
    seed: int
    curriculum: Mapping[str, list[Any]]
    """The lists `step`, `rank` and `levers` of results.json, with one entry per logged decision."""


class RunContext(NamedTuple):
    """The privileged inputs that only a `Control` receives."""

    load_finished_runs: Callable[[Path], Iterable[FinishedRun]]
    """Reads a sweep directory."""
    env: CurriculumEnv | None = None
    """`None` during config validation."""
    validation_splits: Mapping[str, Frames] = MappingProxyType({})
    """The labelled frames, by target name."""


class Control(Agent):
    excluded_attributes: ClassVar[tuple[str, ...]] = ("run",)

    def attach_run(self, run: RunContext) -> None:
        """Store `run` before the first decision."""
        self.run = run

    @property
    def env(self) -> CurriculumEnv:
        assert self.run.env
        return self.run.env


class OracleSettings(Choice):
    offsets: bool = False
    """End each stage with the logit offsets that maximise mIoU on its validation frames."""


class Oracle(Control):
    """A ranking by ascending ground-truth IoU on the current stage's targets."""

    settings: OracleSettings

    def act(self, observation: np.ndarray) -> Action:
        trainer, config = self.env.trainer, self.env.config
        splits = [self.run.validation_splits[name] for name in config.schedule[trainer.stage_index]]
        student = Predictor(trainer.student)
        ranking = LabelledPixels.from_splits(student, splits, _RANKING_FRAME_COUNT).rank_classes()
        if not self.settings.offsets:
            return Action(ranking)
        offsets = get_default_logit_offsets(observation)
        if 0 < trainer.stage_step >= trainer.stage_step_count - config.steps_per_decision:
            deployed = trainer.get_model().predictor
            pixels = LabelledPixels.from_splits(deployed, splits, _OFFSET_FRAME_COUNT)
            offsets = offsets + pixels.optimize_offsets()
        return Action(ranking, offsets)


class ReplaySettings(Choice):
    rankings: Path
    """The directory of a sweep whose runs have this run's length."""
    follows: str = "heuscm"
    """The agent whose finished runs are replayed."""
    shift: NonNegativeInt = 1
    """The offset from this run's seed to the replayed one, modulo the sweep's sorted seeds."""
    offsets: bool = False
    """Also replay the logit offsets, loss weights and pasted fraction."""


class Replay(Control):
    """The recorded actions of another seed's run, which cannot depend on this run's state."""

    settings: ReplaySettings
    excluded_attributes = "actions", "end_steps"

    def attach_run(self, run: RunContext) -> None:
        super().attach_run(run)
        curriculum = self._select_run(run.load_finished_runs(self.settings.rankings)).curriculum
        ranks = curriculum.get("rank") or [None]
        if any(rank is None or len(rank) != self.classes for rank in ranks):
            raise InputError(
                f"agent.rankings: the runs in {self.settings.rankings} "
                f"do not rank {self.classes} classes"
            )
        parameters = (self.settings.offsets and curriculum.get("levers")) or [{}] * len(ranks)
        self.actions = [
            Action(np.argsort(rank), **fields)
            for rank, fields in zip(ranks, parameters, strict=True)
        ]
        # Relative to the last step, so that runs with and without source training align.
        self.end_steps = np.subtract(curriculum["step"], curriculum["step"][-1])

    def act(self, observation: np.ndarray) -> Action:
        relative_step = self.env.trainer.step - self.env.config.total_steps
        return self.actions[np.searchsorted(self.end_steps, relative_step, side="right")]

    def _select_run(self, finished_runs: Iterable[FinishedRun]) -> FinishedRun:
        agent, shift, runs = self.settings.follows, self.settings.shift, {}
        prefix = f"agent.rankings: {self.settings.rankings}"
        for run in finished_runs:
            if run.agent == agent:
                if run.seed in runs:
                    raise InputError(f"{prefix} has several {agent} runs with seed {run.seed}")
                runs[run.seed] = run
        if self.seed not in runs:
            raise InputError(f"{prefix} has no finished {agent} run with seed {self.seed}")
        if shift >= len(runs):
            raise InputError(f"{prefix} needs {agent} runs for {shift + 1} seeds (shift={shift})")
        seeds = sorted(runs)
        return runs[seeds[(seeds.index(self.seed) + shift) % len(seeds)]]


class SameAreaSettings(ReplaySettings):
    shift: NonNegativeInt = 0


class SameArea(Replay):
    """A random ranking whose top half covers the same source area as the replayed ranking's."""

    settings: SameAreaSettings

    def act(self, observation: np.ndarray) -> Action:
        def compute_area(ranking: Any) -> Any:
            return observation[ranking[: (self.classes + 1) // 2], Column.SOURCE_SHARE].sum()

        replayed = super().act(observation)
        area = compute_area(replayed.ranking)
        candidates = [self.rng.permutation(self.classes) for _ in range(_CANDIDATE_COUNT)]
        nearest = min(candidates, key=lambda ranking: abs(compute_area(ranking) - area))
        return replayed._replace(ranking=nearest)
