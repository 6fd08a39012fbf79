"""Corrections for class imbalance: mIoU weights classes equally, cross-entropy weights pixels."""

import numpy as np
import torch
from torch import Tensor

from ...data.classes import IGNORE
from ...distributed.shards import sum_over_ranks

# Bounds the offset of a class that has only a few source pixels.
_MIN_CLASS_FREQUENCY = 1e-3


def compute_logit_adjustment(class_frequencies: np.ndarray, strength: float) -> np.ndarray:
    """Compute the centred offsets −τ·log π_c (Menon et al., 2021), with τ = `strength`.

    A class with frequency 0 gets the lowest offset.
    """
    offsets = -strength * np.log(class_frequencies.clip(_MIN_CLASS_FREQUENCY))
    offsets[class_frequencies == 0] = offsets.min()
    return offsets - offsets.mean()


def compute_dice_loss(logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    """Compute 1 − (2·Σpt + 1) / (Σp + Σt + 1), averaged over the classes present in `labels`.

    The sums over the batch (B, C, H, W) use the pixel `weights`. The loss is scaled by the mean
    weight, like the cross-entropy.
    """
    weights = torch.ones_like(labels, dtype=logits.dtype) if weights is None else weights
    valid_weights = (weights * (labels != IGNORE))[:, None]
    class_ids = torch.arange(logits.shape[1], device=labels.device)[:, None, None]
    probabilities, one_hot = logits.softmax(1), (labels[:, None] == class_ids) * valid_weights
    terms = probabilities * one_hot, probabilities * valid_weights, one_hot
    intersection, predicted_area, true_area = sum_over_ranks(*(x.sum((0, 2, 3)) for x in terms))
    is_present = true_area > 0
    losses = (1 - (2 * intersection + 1) / (predicted_area + true_area + 1)) * is_present
    return losses.sum() / is_present.sum().clamp_min(1) * weights.mean()
