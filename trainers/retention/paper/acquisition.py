"""Equations 1 to 5 of Yang et al. (AAAI 2024): pixel weights and pseudo-label blending."""

import torch
from torch import Tensor

from ...models.prototypes import compute_class_sums


def confidence(probabilities: Tensor) -> Tensor:
    """Compute equation 1: q = max_c g(x)_c, from (B, C, H, W) to (B, H, W)."""
    return probabilities.amax(1)


def model_weights(current: Tensor, previous: Tensor, alpha: float) -> Tensor:
    """Compute equation 2: M_mod = (1 − α)·q_cur + α·q_pre, from both teachers' probabilities."""
    return torch.lerp(confidence(current), confidence(previous), alpha)


def feature_weights(
    features: Tensor, labels: Tensor, prototypes: Tensor, observed_mask: Tensor
) -> Tensor:
    """Compute equation 3: M_feat = max(0, 1 − |TR_k − SR_k|² / Σ_c |TR_c − SR_k|²) for class k.

    TR is an image's mean of `features` (B, D, h, w) under `labels` (B, H, W), and c runs over the
    classes predicted in that image. SR is `prototypes` (C, D). A class has weight 1 if it is
    not in the source's `observed_mask` (C,), or covers no position of the feature map.
    """
    class_count = len(prototypes)
    sums, counts = compute_class_sums(features, labels, class_count)
    predicted = counts > 0
    target = sums / counts.clamp_min(1)[..., None]
    distances = (target[:, :, None] - prototypes).square().sum(3) * predicted[..., None]
    ratio = distances.diagonal(dim1=1, dim2=2) / distances.sum(1).clamp_min(1e-12)
    class_weights = torch.where(predicted & observed_mask, (1 - ratio).clamp_min(0), 1.0)
    return class_weights.gather(1, labels.flatten(1).clamp_max(class_count - 1)).view_as(labels)


def previous_is_surer(current: Tensor, previous: Tensor) -> Tensor:
    """Compute equation 4: M_con = 1 where q_pre > q_cur."""
    return confidence(previous) > confidence(current)


def blend_labels(current: Tensor, previous: Tensor, previous_weights: Tensor | float) -> Tensor:
    """Compute equation 5: p = argmax_c (g_cur + M_con · M_feat_pre · g_pre)."""
    blend_weights = previous_is_surer(current, previous) * previous_weights
    return torch.addcmul(current, blend_weights[:, None], previous).max(1).indices
