"""The α-fair policy gradient, for J = Σ_c V_c^(1−α) / (1 − α)."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ...envs import Column

# Without a lower bound, a class whose value stays near zero would receive all of the weight.
VALUE_FLOOR = 0.05


def compute_fairness_weights(values: Tensor, alpha: float) -> Tensor:
    """Return w_c ∝ ∂J/∂V_c = V_c^−α, normalised to a mean of 1 over the classes (..., C).

    α = 0 is uniform, α = 1 maximises Σ log V_c, and α → ∞ maximises the minimum value.
    """
    return (-alpha * values.clamp_min(VALUE_FLOOR).log()).softmax(-1) * values.shape[-1]


def compute_class_advantages(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    gamma: float,
    gae_lambda: float,
    truncated: Tensor | None = None,
) -> Tensor:
    """Estimate per-class advantages (T, C) by GAE, with δ = (1 − γ)·r + γ·V(s′) − V(s).

    The factor 1 − γ keeps values on the scale of the rewards. Where `terminated` (T,) is true, s′
    is in the next stage and independent of the action, so the reward replaces V(s′). Where
    `truncated` (T,) is true, V(s′) is valid but the next row belongs to another episode.
    """
    bootstrap = torch.where(terminated[:, None], rewards, next_values)
    advantages = torch.lerp(rewards, bootstrap, gamma) - values
    return _accumulate_deltas(advantages, _is_done(terminated, truncated), gamma * gae_lambda)


def compute_paired_advantages(leads: Tensor, is_done: Tensor, discount: float) -> Tensor:
    """Estimate per-class advantages (T, C) from the `leads` over a paired rollout's rewards.

    Both rollouts start from one state and train on the same crops, so a change in the lead is
    due to the actions alone.
    """
    previous_leads = torch.where(_is_first(is_done)[:, None], 0, leads.roll(1, 0))
    return _accumulate_deltas(leads - previous_leads, is_done, discount)


def _accumulate_deltas(deltas: Tensor, is_done: Tensor, discount: float) -> Tensor:
    for index in reversed(range(len(deltas) - 1)):
        deltas[index] += discount * deltas[index + 1] * ~is_done[index]
    return deltas


def _is_done(terminated: Tensor, truncated: Tensor | None) -> Tensor:
    return terminated if truncated is None else terminated | truncated


def _is_first(is_done: Tensor) -> Tensor:
    return torch.cat([is_done.new_ones(1), is_done[:-1]])


def compute_fair_credit(advantages: Tensor, values: Tensor, areas: Tensor, alpha: float) -> Tensor:
    """Return w_c·A_c + a_c·Σ_{k≠c} w_k·A_k (T, C), centred per class and scaled to unit RMS.

    With a_c = 1 the expected update is nearly parallel to the true gradient, with a larger norm
    because the rank probabilities do not factorise the ranking's. The other classes' noise then
    dominates. A pasted class affects the others through the pixels that it occludes, so a_c is its
    area fraction, which adds bias and removes most of the variance.
    """
    weighted = compute_fairness_weights(values, alpha) * advantages
    weighted = weighted - weighted.mean(0)
    credit = weighted + areas * (weighted.sum(-1, keepdim=True) - weighted)
    return credit / credit.square().mean().sqrt().clamp_min(1e-8)


def compute_fair_targets(
    rollout: Mapping[str, Tensor],
    values: Tensor,
    next_values: Tensor,
    alpha: float,
    gamma: float,
    gae_lambda: float,
) -> tuple[Tensor, Tensor]:
    """Return the policy's credit and the critic's regression targets, both (T, C)."""
    rewards, terminated, truncated = rollout["reward"], rollout["cut"], rollout.get("truncated")
    advantages = compute_class_advantages(
        rewards, values, next_values, terminated, gamma, gae_lambda, truncated
    )
    returns, areas = values + advantages, rollout["observation"][..., Column.SOURCE_SHARE]
    if (paired := rollout.get("paired_reward")) is not None:
        is_done = _is_done(terminated, truncated)
        advantages = compute_paired_advantages(rewards - paired, is_done, gamma * gae_lambda)
        # Unlike the critic's values, the paired rewards are independent of this rollout's actions.
        values = paired
    return compute_fair_credit(advantages, values, areas, alpha), returns


def get_previous_rewards(rollout: Mapping[str, Tensor]) -> Tensor:
    """Return each decision's preceding reward (T, C), which is the critic's baseline.

    The first decision of a rollout or stage has no predecessor, and uses its own reward.
    """
    rewards, is_first = rollout["reward"], _is_first(rollout["cut"])
    return torch.where(is_first[:, None], rewards, rewards.roll(1, 0))


def compute_fair_mean(values: Tensor, alpha: float) -> Tensor:
    """Return the power mean of `values` (..., C) with exponent 1 − α, which is monotonic in J.

    J is undefined below `VALUE_FLOOR`, so any deficit counts linearly: a reward may be negative.
    """
    deficit = (values - VALUE_FLOOR).clamp_max(0).mean(-1)
    log_values = values.clamp_min(VALUE_FLOOR).log()
    if abs(1 - alpha) < 1e-3:
        return log_values.mean(-1).exp() + deficit
    log_mean = ((1 - alpha) * log_values).logsumexp(-1) - math.log(values.shape[-1])
    return (log_mean / (1 - alpha)).exp() + deficit
