"""Per-class scores from the student's and the teacher's probabilities."""

import numpy as np
import torch
from torch import Tensor

from ...trainers.data.classes import IGNORE
from ...trainers.models import Segmenter
from ...trainers.models.prototypes import downsample_labels

# Additive smoothing, in feature positions: a class predicted at few positions gets a low score.
_PSEUDO_COUNT = 5
_INVERSE_TEMPERATURE = 3


def compute_transferability(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the per-class soft IoU Σpq / Σ(p + q − pq) of two probability maps (B, C, h, w).

    The teacher normalises with the target's batch statistics and the student with its running
    statistics, so the score measures a class's robustness to the domain shift.
    """
    intersection = (student * teacher).sum((0, 2, 3))
    return intersection / ((student + teacher).sum((0, 2, 3)) - intersection).clamp_min(1e-3)


@torch.no_grad()
def compute_soft_iou(network: Segmenter, images: Tensor, labels: Tensor) -> np.ndarray:
    """Return the per-class soft IoU with `labels` (B, H, W), which small weight updates change."""
    logits = network.eval()(images).logits
    labels = downsample_labels(labels, logits.shape[2:])[:, None]
    one_hot = labels == torch.arange(network.classes, device=labels.device)[:, None, None]
    probabilities = (_INVERSE_TEMPERATURE * logits).softmax(1) * (labels != IGNORE)
    return compute_transferability(probabilities, one_hot.float()).cpu().numpy()


def compute_discriminability(student: Tensor) -> Tensor:
    """Return each class's mean probability over the positions where it is the argmax."""
    is_argmax = student == student.amax(1, keepdim=True)
    return (student * is_argmax).sum((0, 2, 3)) / (is_argmax.sum((0, 2, 3)) + _PSEUDO_COUNT)
