"""The actor-critic network: state encoder, SKFEN, then ClassGen."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ...envs import Column
from .class_features import CLASS_FEATURE_DIM, SUMMARY_DIM, compute_class_features
from .gm_vae import GmVae
from .skfen import LATENT_DIM, Skfen

_HIDDEN_DIM = 32
_LOGIT_LIMIT = 4.0
_RESIDUAL_SCALE = 0.05


class Policy(nn.Module):
    """A network whose weights are shared across classes, so it accepts any class count."""

    def __init__(
        self,
        state_encoder: bool,
        key_features: bool,
        temperature: float = 1,
        custom_column_count: int = 0,
    ) -> None:
        super().__init__()
        self.temperature = temperature
        self.custom_column_count = custom_column_count
        # Built first, so that its initial weights do not depend on the optional components.
        class_gen = ClassGen(SUMMARY_DIM + LATENT_DIM, custom_column_count)
        self.vae = GmVae(CLASS_FEATURE_DIM, LATENT_DIM) if state_encoder else None
        self.projection = None if state_encoder else nn.Linear(CLASS_FEATURE_DIM, LATENT_DIM)
        self.skfen = Skfen() if key_features else nn.Identity()
        self.class_gen = class_gen

    def fill_missing_weights(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return `tensors` with the current weights of the custom-column head, if they lack it."""
        head = self.class_gen.own
        return {**(head.state_dict(prefix="class_gen.own.") if head else {}), **tensors}

    def compute_features(self, observations: Tensor) -> Tensor:
        return compute_class_features(observations, self.custom_column_count)

    def forward(
        self, observations: Tensor, previous_rewards: Tensor | float = 0
    ) -> tuple[Tensor, Tensor]:
        """Return per-class logits and values. A value is `previous_rewards` plus a residual.

        An untrained critic is therefore approximately correct for any reward.
        """
        rows = self.compute_features(observations)
        latents = self.vae(rows).latent if self.vae else self.projection(rows)  # type: ignore[misc]
        # The latent is scaled down, so that the summary columns dominate early in training.
        features = torch.cat([rows[..., :SUMMARY_DIM], self.skfen(latents).tanh() / 4], -1)
        custom_columns = observations[..., len(Column) : len(Column) + self.custom_column_count]
        logits, residuals = self.class_gen(features, custom_columns)
        return logits / self.temperature, previous_rewards + _RESIDUAL_SCALE * residuals


class ClassGen(nn.Module):
    def __init__(self, input_dim: int, custom_column_count: int) -> None:
        super().__init__()
        self.actor, self.critic = _build_head(input_dim), _build_head(input_dim)
        # A separate head, so that a policy trained without custom columns still loads.
        self.own = _build_head(custom_column_count) if custom_column_count else None

    def forward(self, features: Tensor, custom_columns: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.actor(features)[..., 0]
        logits = logits + (self.own(custom_columns)[..., 0] if self.own else 0)
        # Bounded logits keep the policy exploring, because the best ranking changes over time.
        logits = _LOGIT_LIMIT * torch.tanh((logits - logits.mean(-1, keepdim=True)) / _LOGIT_LIMIT)
        return logits, self.critic(features)[..., 0]


def _build_head(input_dim: int) -> nn.Module:
    output_layer = nn.Linear(_HIDDEN_DIM, 1, bias=False)
    nn.init.zeros_(output_layer.weight)
    return nn.Sequential(nn.Linear(input_dim, _HIDDEN_DIM), nn.Tanh(), output_layer)
