"""Paired rollouts: two sequences of decisions from one state, on the same training crops."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from ...agents import AGENTS, run_decision
from ...agents.heuscm.learning import LearningAgent, Rollout, to_tensors
from ...envs import CurriculumEnv
from ...trainers.core.seeding import make_rng
from ...trainers.core.settings import compute_digest
from ...trainers.data.config import DataConfig
from ...trainers.data.dataset import ScoringData, TrainingData, open_data
from ..config import RunConfig
from ..run.source_training import load_or_train_source_network
from ..storage.identity import RunIdentity


class PracticeRun(NamedTuple):
    config: RunConfig
    identity: RunIdentity


class RolloutPair(NamedTuple):
    run_index: int
    rollouts: list[Rollout]
    """Two rollouts. The `paired_reward` of each is the `reward` of the other."""


class EpisodeRunner:
    """Plays episodes of `runs`, in a random order in which each run occurs once per pass."""

    env: CurriculumEnv
    agent: LearningAgent

    def __init__(self, runs: Sequence[PracticeRun], cache_directory: Path, seed: int) -> None:
        self.runs = runs
        self.cache_directory = cache_directory
        self.rng = make_rng(seed, "episodes")
        self._remaining_indices: list[int] = []
        self._data: dict[str, tuple[TrainingData, ScoringData]] = {}

    def collect_pair(self, weights: dict[str, torch.Tensor]) -> RolloutPair:
        """Sample two rollouts from the current state. The episode continues from the second."""
        if not hasattr(self, "env") or self.env.trainer.finished:
            self._start_episode()
        self.agent.policy.load_state_dict(weights)
        state = copy.deepcopy(self.env.state_dict())
        first = self._collect_rollout()
        self.env.load_state_dict(state)
        second = self._collect_rollout()
        first["paired_reward"], second["paired_reward"] = second["reward"], first["reward"]
        return RolloutPair(self._run_index, [first, second])

    def _collect_rollout(self) -> Rollout:
        observation, decisions = self.env.get_observation(), []
        for _ in range(self.agent.settings.decisions_per_update):
            transition = run_decision(self.env, self.agent, observation, learn=False)
            decisions.append(to_tensors(transition))
            observation = transition.next_observation
            if self.env.trainer.finished:
                break
        return torch.utils.data.default_collate(decisions)

    def _start_episode(self) -> None:
        if not self._remaining_indices:
            self._remaining_indices = self.rng.permutation(len(self.runs)).tolist()
        self._run_index = self._remaining_indices.pop()
        config, identity = self.runs[self._run_index]
        data, scoring_data = self._open_data(config)
        network, _ = load_or_train_source_network(
            config, data, self.cache_directory, lambda step, losses: None, identity
        )
        self.env = CurriculumEnv(config, data, network, oracle_splits=scoring_data.targets)
        self.env.reset(seed=(seed := int(self.rng.integers(2**31))))
        agent = AGENTS.get_class(config.agent.name)(config.agent, self.env.observation_space, seed)
        assert isinstance(agent, LearningAgent)
        self.agent = agent

    def _open_data(self, config: RunConfig) -> tuple[TrainingData, ScoringData]:
        values = config.model_dump(include={*DataConfig.model_fields, "start", "guide"})
        key = compute_digest(values, config.needs_references, config.holdout_fraction)
        if key not in self._data:
            self._data[key] = open_data(config, self.cache_directory / "frames")
        return self._data[key]
