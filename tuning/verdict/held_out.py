"""The decision from `labelled` frames that the compared models were not trained on."""

from collections.abc import Collection, Mapping

import numpy as np

from ...trainers.data.frames import Frames
from ...trainers.inference.evaluation import count_frame_pixels
from ...trainers.inference.metrics import compute_iou_from_counts, compute_optional_mean
from ...trainers.inference.predictor import Predictor
from .record import LABEL_MARGIN, DomainVerdict
from .rule import compute_margin

HeldOutCounts = Mapping[str, np.ndarray]
"""By target name: (frames, 2, 3, C) results of `count_frame_pixels`, before and after."""

_MIN_FRAME_COUNT = 3


def count_held_out_pixels(
    unadapted: Predictor, adapted: Predictor, splits: Mapping[str, Frames]
) -> HeldOutCounts:
    return {
        name: np.stack([count_frame_pixels(model, frames) for model in (unadapted, adapted)], 1)
        for name, frames in splits.items()
    }


def compute_adapted_miou(held_out: HeldOutCounts, box_targets: Collection[str]) -> float | None:
    """Average mIoU after adaptation. The `box_targets` count only if no target has masks."""
    names = [name for name in held_out if name not in box_targets] or held_out
    iou = (compute_iou_from_counts(*held_out[name][:, 1].sum(0)) for name in names)
    return compute_optional_mean(map(compute_optional_mean, iou))


def apply_held_out_counts(domain: DomainVerdict, counts: np.ndarray) -> None:
    """Let `counts` decide `domain`, with a jackknife margin because the frames are few."""
    if (frame_count := len(counts)) < _MIN_FRAME_COUNT:
        domain.reason += f"; held-out frames decide from {_MIN_FRAME_COUNT} on, not {frame_count}"
        return
    totals = counts.sum(0)
    true_positives, truth_counts, false_positives = np.moveaxis(totals - counts, 2, 0)
    jackknife_iou = 100 * true_positives / (truth_counts + false_positives).clip(1)
    gains = jackknife_iou[:, 1] - jackknife_iou[:, 0]
    margin = float(compute_margin(gains[:, totals[0, 1] > 0].mean(1)))
    domain.apply_labels(
        compute_iou_from_counts(*totals[0]),
        compute_iou_from_counts(*totals[1]),
        f"mIoU on {frame_count} held-out frames",
        max(margin, LABEL_MARGIN),
        compute_margin(gains).clip(LABEL_MARGIN).tolist(),
    )
