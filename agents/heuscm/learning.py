"""The base class of learning agents: action sampling, the rollout buffer and checkpointing."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from safetensors.torch import load_file
from torch import Tensor

from ...envs import Action, Column
from ...envs.observation.layout import ObservationSpace
from ...trainers.core.errors import DivergedError
from ...trainers.core.registry import Choice
from ...trainers.core.seeding import seed_torch_rng
from ...trainers.core.settings import Fraction
from ...trainers.training.optimizer import load_optimizer_state
from ..base import Agent, Transition
from ..offsets import add_default_logit_offsets
from .class_features import POLICY_COLUMN_COUNT
from .fairness import compute_fairness_weights
from .plackett_luce import compute_first_pick_entropy, sample_ranking
from .policy import Policy
from .policy_file import load_policy, save_policy

Rollout = dict[str, Tensor]
"""Consecutive results of `to_tensors`, stacked along the first axis."""


class LearningSettings(Choice):
    alpha: NonNegativeFloat = 4.0
    gamma: Fraction = 0.9
    gae_lambda: Fraction = 0.5
    learning_rate: PositiveFloat = 0.003
    decisions_per_update: int = Field(default=16, ge=2)
    entropy_bonus: NonNegativeFloat = 0.01
    policy: Path | None = None
    """The initial policy: a policy file, or the run directory that contains one."""
    pretrained: bool = True
    """Start from the shipped policy, unless `policy` is set."""
    offsets: bool = False
    """Also set the default logit offsets, if the method applies none."""
    frozen: bool = False
    """Sample from the policy without updating it."""


class LearningAgent(Agent):
    settings: LearningSettings
    optimizer: torch.optim.Optimizer
    shipped_policy: ClassVar[Path]
    excluded_attributes: ClassVar[tuple[str, ...]] = (
        *("policy", "optimizer", "rollout_buffer", "latest_reward"),
        *("column_count", "_diagnostics"),
    )

    def __init__(
        self, settings: LearningSettings, observation_space: ObservationSpace, seed: int
    ) -> None:
        super().__init__(settings, observation_space, seed)
        with seed_torch_rng(seed, "agent weights"):
            self.policy = self.build_policy(observation_space)
        if settings.policy:
            load_policy(self.policy, settings.policy)
        elif settings.pretrained:
            # The file also has the weights of disabled components.
            self.policy.load_state_dict(load_file(self.shipped_policy), strict=False)
        self.column_count = observation_space.shape[1]
        self.rollout_buffer: list[dict[str, Tensor]] = []
        self.latest_reward = torch.zeros(self.classes)
        self._diagnostics: dict[str, np.ndarray | float] = {}

    @property
    def alpha(self) -> float:
        return self.settings.alpha

    def build_policy(self, observation_space: ObservationSpace) -> Policy:
        raise NotImplementedError

    def optimize_policy(self, rollouts: list[Rollout]) -> None:
        raise NotImplementedError

    def update_policy(self, rollouts: list[Rollout]) -> None:
        """Optimise on one rollout per environment. Raise `DivergedError` on overflow."""
        self.optimize_policy(rollouts)
        with torch.no_grad():
            tensors = *self.policy.parameters(), *self.policy(rollouts[0]["observation"])
        # Test the squares, which the loss uses: RLlib zeroes a non-finite gradient and continues.
        if not all(tensor.square().isfinite().all() for tensor in tensors):
            raise DivergedError(
                f"agent '{self.settings.name}' diverged: the policy's weights or outputs overflow; "
                f"lower agent.learning_rate ({self.settings.learning_rate:g})"
            )

    @torch.no_grad()
    def act(self, observation: np.ndarray) -> Action | np.ndarray:
        logits, values = self.policy(torch.from_numpy(observation), self.latest_reward)
        self._diagnostics = {
            "value": values.numpy(),
            "fairness_weight": compute_fairness_weights(values, self.alpha).numpy(),
            "policy_entropy": compute_first_pick_entropy(logits).item(),
        }
        ranking = sample_ranking(logits.numpy(), self.rng)
        return add_default_logit_offsets(ranking, observation) if self.settings.offsets else ranking

    def observe(self, transition: Transition) -> None:
        decision = to_tensors(transition)
        self.latest_reward = decision["reward"]
        if self.settings.frozen:
            return
        self.rollout_buffer.append(decision)
        if len(self.rollout_buffer) == self.settings.decisions_per_update:
            self.update_policy([torch.utils.data.default_collate(self.rollout_buffer)])
            self.rollout_buffer = []

    def diagnostics(self) -> dict[str, np.ndarray | float]:
        return self._diagnostics

    def save_artifacts(self, directory: Path) -> None:
        save_policy(self.policy, directory)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "policy": self.policy.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "gathered": list(self.rollout_buffer),
            "latest_reward": self.latest_reward,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.policy.load_state_dict(self.policy.fill_missing_weights(state["policy"]))
        load_optimizer_state(self.optimizer, state["optimizer"])
        self.rollout_buffer = [self._pad_observations(decision) for decision in state["gathered"]]
        self.latest_reward = state.get("latest_reward", self.latest_reward)

    def _pad_observations(self, decision: dict[str, Tensor]) -> dict[str, Tensor]:
        """Insert zeros for `Column.MISSING_OFFSET`, which format 1 lacks and the policy ignores."""
        if decision["observation"].shape[1] == self.column_count:
            return decision
        padding, padded = torch.zeros(self.classes, len(Column) - POLICY_COLUMN_COUNT), {}
        for key in ("observation", "next_observation"):
            summary, prototypes = decision[key].tensor_split([POLICY_COLUMN_COUNT], 1)
            padded[key] = torch.cat([summary, padding, prototypes], 1)
        return decision | padded


def to_tensors(transition: Transition) -> dict[str, Tensor]:
    """Convert `transition` to a rollout entry. The key `cut` is true at the end of a stage."""
    return {
        "observation": torch.tensor(transition.observation),
        "ranking": torch.tensor(np.asarray(transition.ranking)),
        "next_observation": torch.tensor(transition.next_observation),
        "reward": torch.tensor(transition.info["vector_reward"]).float(),
        "cut": torch.tensor(transition.info["stage_ended"]),
    }
