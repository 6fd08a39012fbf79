"""HeuSCM (CVPR 2026): a learned ranking, trained with the α-fair policy gradient."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from ...envs import Action
from ...envs.observation.layout import ObservationSpace
from .fairness import compute_fair_targets, get_previous_rewards
from .learning import LearningAgent, LearningSettings, Rollout
from .plackett_luce import compute_first_pick_entropy, compute_rank_log_probabilities
from .policy import Policy

# ClassGen learns from few decisions, so its input features must change slowly.
_ENCODER_RATE_FACTOR = 0.1


class HeuSCMSettings(LearningSettings):
    temperature: float = Field(default=0.5, ge=0.1)
    """The divisor of the logits. Exploration lowers a run's accuracy, but helps pre-training."""
    state_encoder: bool = True
    """Encode the state with the GM-VAE; if false, with a linear layer."""
    key_features: bool = True
    """Apply SKFEN to the latent."""
    fair_gradient: bool = True
    """Weight the classes by `alpha`; if false, uniformly."""


class HeuSCM(LearningAgent):
    """HeuSCM's agent. Without a pre-trained policy, the first rollout pre-trains the GM-VAE."""

    settings: HeuSCMSettings
    shipped_policy = Path(__file__).with_name("heuscm.safetensors")
    excluded_attributes = ("warmed_up",)

    def __init__(
        self, settings: HeuSCMSettings, observation_space: ObservationSpace, seed: int
    ) -> None:
        super().__init__(settings, observation_space, seed)
        self.warmed_up = settings.pretrained or settings.policy is not None
        head = list(self.policy.class_gen.parameters())
        encoder = [weight for weight in self.policy.parameters() if weight not in set(head)]
        groups: list[dict[str, Any]] = [
            {"params": head},
            {"params": encoder, "lr": _ENCODER_RATE_FACTOR * settings.learning_rate},
        ]
        self.optimizer = torch.optim.AdamW(groups, settings.learning_rate)

    @property
    def alpha(self) -> float:
        return self.settings.alpha if self.settings.fair_gradient else 0.0

    def build_policy(self, observation_space: ObservationSpace) -> Policy:
        settings, column_count = self.settings, observation_space.custom_column_count
        return Policy(
            settings.state_encoder, settings.key_features, settings.temperature, column_count
        )

    @torch.no_grad()
    def act(self, observation: np.ndarray) -> Action | np.ndarray:
        action = super().act(observation)
        if vae := self.policy.vae:
            modes = vae(self.policy.compute_features(torch.from_numpy(observation))).log_modes.exp()
            self._diagnostics["mixture_mode"] = int(modes.sum(0).argmax())
            self._diagnostics["class_mode"] = modes.argmax(1).numpy()
        return action

    def optimize_policy(self, rollouts: list[Rollout]) -> None:
        loss = torch.zeros(())
        if vae := self.policy.vae:
            # Rollouts can differ in the class count and the feature dimension.
            features = (self.policy.compute_features(r["observation"]) for r in rollouts)
            states = torch.cat([rows.flatten(0, 1) for rows in features])
            if not self.warmed_up:
                vae.fit_states(states, int(self.rng.integers(2**31)))
            vae.freeze_decoder()
            loss = vae.compute_reconstruction_loss(states)
        self.warmed_up = True
        self.optimizer.zero_grad()
        (loss + torch.stack([*map(self._compute_fair_loss, rollouts)]).mean()).backward()
        self.optimizer.step()

    def _compute_fair_loss(self, rollout: Rollout) -> Tensor:
        settings = self.settings
        logits, values = self.policy(rollout["observation"], get_previous_rewards(rollout))
        with torch.no_grad():
            next_values = self.policy(rollout["next_observation"], rollout["reward"])[1]
            credit, returns = compute_fair_targets(
                rollout, values, next_values, self.alpha, settings.gamma, settings.gae_lambda
            )
        policy_loss = -(compute_rank_log_probabilities(logits, rollout["ranking"]) * credit).mean()
        value_loss = (values - returns).square().mean()
        entropy = compute_first_pick_entropy(logits).mean()
        return policy_loss + value_loss - settings.entropy_bonus * entropy

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"warmed_up": self.warmed_up}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.warmed_up = state["warmed_up"]
