"""Intersection over union, from pixel counts pooled over a split."""

from collections.abc import Iterable

import numpy as np

ClassScores = list[float | None]
"""IoU in percent for each class; `None` for a class that is absent from the ground truth."""


def compute_class_iou(confusion: np.ndarray) -> ClassScores:
    """Compute IoU from `confusion` (C, C), which has a row for each true class."""
    true_positives = confusion.diagonal()
    false_positives = confusion.sum(0) - true_positives
    return compute_iou_from_counts(true_positives, confusion.sum(1), false_positives)


def compute_iou_from_counts(
    true_positives: np.ndarray, truth_counts: np.ndarray, false_positives: np.ndarray
) -> ClassScores:
    return [
        float(100 * true_positives[index] / (count + false_positives[index])) if count else None
        for index, count in enumerate(truth_counts)
    ]


def compute_optional_mean(values: Iterable[float | None]) -> float | None:
    """Average the `values` that are not `None`. Return `None` if there are none."""
    present = [value for value in values if value is not None]
    return sum(present) / len(present) if present else None
