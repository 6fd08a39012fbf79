"""Pixel counts from the predictions of two models and their witnesses on unlabelled frames."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ...trainers.data.frames import Frames
from ...trainers.inference.evaluation import compute_confusion_matrix
from ...trainers.inference.label_free import ViewPredictions, predict_views
from ...trainers.inference.predictor import Predictor, compute_argmax_labels
from .features import FeatureExtractor, FeatureType
from .witness import Witness

_MIN_CLASS_FRACTION, _MIN_CLASS_FRAMES = 0.001, 3


@dataclass(frozen=True)
class PredictionCounts:
    """The counts of one model. Each array has the shape (frames, classes) unless stated."""

    pixels: np.ndarray
    view_intersections: np.ndarray
    """Pixels that have the class both in the image and in its downscaled mirror image."""
    view_unions: np.ndarray
    positions: np.ndarray
    """Like `pixels`, at the resolution of the logits."""
    probabilities: np.ndarray
    """The probability of the class, summed over its `positions`."""
    witness_pixels: np.ndarray
    """(frames, witnesses, classes)."""
    witness_intersections: np.ndarray
    """(frames, witnesses, classes)."""

    @classmethod
    def from_frames(cls, frame_counts: Sequence[Sequence[Tensor]]) -> Self:
        columns = zip(*frame_counts, strict=True)
        return cls(*(torch.stack(column).cpu().double().numpy() for column in columns))

    @property
    def class_fractions(self) -> np.ndarray:
        return self.pixels.sum(0) / self.pixels.sum()

    @property
    def consistency(self) -> np.ndarray:
        """The IoU in percent of each class between the two views."""
        return 100 * self.view_intersections.sum(0) / self.view_unions.sum(0).clip(1)

    def compute_confidence(self, axis: int | None = None) -> np.ndarray:
        """Return the percentage by class (`axis` 0), frame (1) or overall; NaN without pixels."""
        with np.errstate(invalid="ignore"):
            return 100 * self.probabilities.sum(axis) / self.positions.sum(axis)

    def compute_agreement(self, excluded_frame: int | None = None) -> np.ndarray:
        """Return the IoU in percent of each class with the witnesses, averaged over them."""
        rows = np.arange(len(self.pixels)) != excluded_frame
        intersections = self.witness_intersections[rows].sum(0)
        unions = self.witness_pixels[rows].sum(0) + self.pixels[rows].sum(0) - intersections
        return 100 * (intersections / unions.clip(1)).mean(0)

    def average_classes(self, values: np.ndarray) -> np.ndarray:
        """Average (..., C) `values` over the classes that a witness finds in several frames."""
        pixels = self.witness_pixels.sum(1)
        frame_counts = (pixels > _MIN_CLASS_FRACTION * pixels.sum(1, keepdims=True)).sum(0)
        return values[..., frame_counts >= min(_MIN_CLASS_FRAMES, int(frame_counts.max()))].mean(-1)


@dataclass(frozen=True)
class Evidence:
    indices: list[int]
    """The frame index of each row of the counts."""
    before: PredictionCounts
    after: PredictionCounts
    changed_fractions: np.ndarray
    """The fraction of each frame's pixels on which the two models differ."""
    feature_type: FeatureType
    source_witness_logits: Mapping[int, Tensor]
    """By frame index. Empty if the witnesses were fitted to predictions, not to source labels."""


def collect_evidence(
    before: Predictor,
    after: Predictor,
    frames: Frames,
    indices: Sequence[int],
    extractor: FeatureExtractor,
    source_witness: Witness | None,
) -> Evidence:
    """Count predictions on the frames at `indices`. Their labels are never read.

    Without a `source_witness`, one witness is fitted to the predictions of each model. Each favours
    its own model, so the mean over both is symmetric.
    """
    class_count = len(frames.classes)
    # Switching experts costs more than a prediction, so frames are grouped by routing weights.
    indices = sorted(indices, key=lambda index: after.route_image(frames[index].image))
    feature_type = source_witness.feature_type if source_witness else extractor.best_type
    features = extractor.extract_features(feature_type, frames, indices)

    def predict_consistent_labels(predictor: Predictor) -> Iterator[Tensor]:
        for index in indices:
            views = predict_views(predictor, frames[index].image)
            yield views.labels.where(views.labels == views.mirror_labels, class_count)

    if source_witness:
        witnesses = [source_witness]
    else:
        witnesses = [
            Witness.from_labels(feature_type, features, labels, class_count)
            for labels in map(predict_consistent_labels, (before, after))
        ]
    before_counts, after_counts, changed_fractions, source_logits = [], [], [], {}
    for index, feature_map in zip(indices, features, strict=True):
        image = frames[index].image
        logits = [witness.compute_logits(feature_map) for witness in witnesses]
        witness_labels = [compute_argmax_labels(scores, image.shape[:2]) for scores in logits]
        before_views, after_views = predict_views(before, image), predict_views(after, image)
        before_counts.append(_count_predictions(before_views, witness_labels))
        after_counts.append(_count_predictions(after_views, witness_labels))
        changed_fractions.append(float((before_views.labels != after_views.labels).float().mean()))
        if source_witness:
            source_logits[index] = logits[0]
    old, new = map(PredictionCounts.from_frames, (before_counts, after_counts))
    return Evidence(indices, old, new, np.array(changed_fractions), feature_type, source_logits)


def _count_predictions(views: ViewPredictions, witness_labels: Sequence[Tensor]) -> list[Tensor]:
    """Return one frame's row of each `PredictionCounts` field."""
    confusion = views.compute_confusion_matrix()
    class_count, pixels, intersections = len(confusion), confusion.sum(1), confusion.diagonal()
    probabilities, labels = views.logits[0].flatten(1).softmax(0).max(0)
    witness_confusion = torch.stack(
        [compute_confusion_matrix(truth, views.labels, class_count) for truth in witness_labels]
    )
    return [
        *(pixels, intersections, pixels + confusion.sum(0) - intersections),
        labels.bincount(minlength=class_count),
        labels.cpu().bincount(probabilities.cpu().double(), class_count),
        *(witness_confusion.sum(2), witness_confusion.diagonal(dim1=1, dim2=2)),
    ]
