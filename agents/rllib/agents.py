"""Agents that train in an RLlib `Learner`, on the run's single environment."""

import os
from pathlib import Path
from typing import ClassVar

from ...envs.observation.layout import ObservationSpace
from ...trainers.core.errors import InputError
from ..heuscm.learning import LearningAgent, Rollout
from ..heuscm.policy import Policy
from .settings import RllibSettings


class RllibPpo(LearningAgent):
    """Stock proximal policy optimisation (PPO) on the α-fair mean of the per-class rewards."""

    settings: RllibSettings
    shipped_policy = Path(__file__).with_name("rllib.safetensors")
    uses_class_credit: ClassVar[bool] = False
    excluded_attributes = ("learner",)

    def build_policy(self, observation_space: ObservationSpace) -> Policy:
        # A Learner needs no Ray cluster, so prevent an implicit `ray.init()`.
        os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            from .learner import StandaloneLearner
        except ImportError as error:
            raise InputError(f"agent '{self.settings.name}' needs ray[rllib]: {error}") from error
        self.learner = StandaloneLearner(self.settings, observation_space, self.uses_class_credit)
        self.optimizer = self.learner.optimizer
        return self.learner.policy

    def optimize_policy(self, rollouts: list[Rollout]) -> None:
        self.learner.update_policy(rollouts)


class RllibFair(RllibPpo):
    """PPO's clipped objective on each class's rank probability, with its α-fair credit."""

    uses_class_credit = True
