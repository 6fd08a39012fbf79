"""The label-free decision: whether agreement with the witness changed by more than a margin."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from .evidence import Evidence
from .record import Direction, classify_change, describe_change, is_iou_lost

MIN_DISTINCT_FRAMES = 6
# In mIoU points, by feature type and by whether the witness was fitted to source labels.
_MIN_MARGINS = {
    ("DINOv2", True): 1.0,
    ("DINOv2", False): 3.0,
    ("filter-bank", True): 2.0,
    ("filter-bank", False): 5.0,
}
_CLASS_MARGIN_FACTOR = 2
_CONFIDENCE_LEVEL = 0.9
_LABEL_ADVICE = "label a few frames and pass them as `val` or --labels"


class Decision(NamedTuple):
    direction: Direction
    reason: str
    class_directions: list[Direction]
    collapsed: bool = False


def decide_without_labels(evidence: Evidence, class_names: Sequence[str]) -> Decision:
    before, after = evidence.before, evidence.after
    before_iou, after_iou = before.compute_agreement(), after.compute_agreement()
    gain = float(after.average_classes(after_iou - before_iou))
    undecided: list[Direction] = ["unclear"] * len(class_names)
    if symptom := _detect_collapse(evidence, class_names, gain):
        return Decision("worse", symptom, undecided, collapsed=True)
    if (frame_count := len(evidence.indices)) < MIN_DISTINCT_FRAMES:
        reason = (
            f"without near-duplicates, {frame_count} of the required {MIN_DISTINCT_FRAMES} frames "
            f"are left; to settle it, add frames of other scenes, or {_LABEL_ADVICE}"
        )
        return Decision("unclear", reason, undecided)

    min_margin = _MIN_MARGINS[evidence.feature_type, bool(evidence.source_witness_logits)]
    jackknife_gains = np.array(
        [after.compute_agreement(row) - before.compute_agreement(row) for row in range(frame_count)]
    )
    margin = max(min_margin, float(compute_margin(after.average_classes(jackknife_gains))))
    class_margins = compute_margin(jackknife_gains).clip(_CLASS_MARGIN_FACTOR * min_margin)
    class_directions = list(
        map(classify_change, after_iou - before_iou, class_margins, strict=True)
    )
    direction = classify_change(gain, margin)
    means = [float(after.average_classes(iou)) for iou in (before_iou, after_iou)]
    reason = describe_change(
        f"mIoU against the witness on {frame_count} distinct frames",
        means,
        margin,
        dict(zip(class_names, zip(before_iou, after_iou, strict=True), strict=True)),
    )
    if direction == "unclear":
        reason += f"; to settle it, {_LABEL_ADVICE}"
    collapsed = direction == "worse" and is_iou_lost(*means)
    return Decision(direction, reason, class_directions, collapsed)


def _detect_collapse(evidence: Evidence, class_names: Sequence[str], gain: float) -> str | None:
    """Return the symptom if the predictions are degenerate after adaptation only."""
    before, after = evidence.before, evidence.after
    if not np.isfinite(after.probabilities).all():
        return "the predictions are not finite"
    # A model that separates no classes before adaptation cannot collapse.
    min_consistency = 100 * min(2, 0.7 * len(class_names))
    if gain >= 0 or before.compute_confidence() < 40 or before.consistency.sum() < min_consistency:
        return None
    top = int(after.class_fractions.argmax())
    fraction = after.class_fractions[top]
    is_dominant = fraction > 0.8 and 1 - fraction < (1 - before.class_fractions.max()) / 10
    # In a scene that is mostly one class, the remaining pixels are still predicted consistently.
    if is_dominant and after.consistency.sum() < 0.75 * before.consistency.sum():
        return (
            f"{fraction:.0%} of pixels are {class_names[top]}, "
            f"against {before.class_fractions[top]:.0%} before adaptation"
        )
    return None


def compute_margin(jackknife_gains: np.ndarray) -> np.ndarray:
    """Return the one-sided confidence bound from leave-one-frame-out gains along axis 0."""
    degrees = len(jackknife_gains) - 1
    return stats.t.ppf(_CONFIDENCE_LEVEL, degrees) * np.sqrt(degrees * jackknife_gains.var(0))
