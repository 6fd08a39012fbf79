"""The mean teacher, an exponential moving average (EMA) of the student, and its pseudo-labels."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from ...core.registry import Choice
from ...core.settings import Fraction
from ...data.classes import IGNORE
from ...distributed.shards import sum_over_ranks
from ...models import Segmenter
from ...models.copies import frozen_copy
from ...models.norms import use_batch_statistics
from ...step import PseudoLabels

_RowCount = Annotated[int, Field(ge=0, le=4096)]


class TeacherSettings(Choice):
    teacher_decay: Fraction = 0.99
    confidence_threshold: Fraction = 0.968
    ignored_rows: tuple[_RowCount, _RowCount] = (0, 0)
    """Top and bottom rows of a crop with zero weight: rectification artefacts and the bonnet."""


def create_teacher(student: Segmenter) -> Segmenter:
    teacher = frozen_copy(student)
    use_batch_statistics(teacher)
    return teacher


@torch.no_grad()
def update_teacher(teacher: Segmenter, student: Segmenter, step_index: int, decay: float) -> None:
    """Apply θ_T ← a·θ_T + (1 − a)·θ_S, with a = min(1 − 1/(step_index + 1), decay)."""
    pairs = zip(teacher.parameters(), student.parameters(), strict=True)
    trainable_pairs = (pair for pair in pairs if pair[1].requires_grad)
    teacher_parameters, student_parameters = zip(*trainable_pairs, strict=True)
    rate = max(1 / (step_index + 1), 1 - decay)
    torch._foreach_lerp_(teacher_parameters, student_parameters, rate)


def compute_pseudo_labels(
    probabilities: Tensor, valid: Tensor, settings: TeacherSettings
) -> PseudoLabels:
    """Return the argmax labels, weighted by the fraction of `valid` pixels that are confident."""
    confidence, labels = probabilities.max(1)
    confident_mask = (confidence >= settings.confidence_threshold) & valid
    confident_count, valid_count = sum_over_ranks(confident_mask.sum(), valid.sum())
    weights = confident_count / valid_count.clamp_min(1) * valid
    top, bottom = settings.ignored_rows
    weights[:, :top] = weights[:, max(0, weights.shape[1] - bottom) :] = 0
    return PseudoLabels(labels.masked_fill(~valid, IGNORE), weights, probabilities)
