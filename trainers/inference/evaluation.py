"""Evaluation of a predictor on a split with masks or boxes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..core.errors import InputError
from ..core.prefetch import prefetch_map
from ..data.batches import to_device
from ..data.frames import Frame, Frames
from ..data.sources.annotations.boxes import BoxMasks, rasterise_boxes
from ..data.sources.entry import Entry
from .batching import predict_items
from .metrics import ClassScores, compute_iou_from_counts
from .predictor import Predictor, compute_argmax_labels
from .width_selection import WidthSelector


def compute_confusion_matrix(labels: Tensor, predictions: Tensor, class_count: int) -> Tensor:
    """Count pixels (C, C) by true class (row) and predicted class (column), except ignored ones."""
    row_offsets = labels.flatten().clamp_max(class_count).int().mul_(class_count)
    indices = row_offsets.add_(predictions.flatten().int())
    counts = indices.bincount(minlength=(class_count + 1) * class_count)
    return counts.view(-1, class_count)[:class_count]


def evaluate_predictor(predictor: Predictor, frames: Frames) -> ClassScores:
    """Compute each class's IoU on `frames`, with predictions upsampled to the label size."""
    return compute_iou_from_counts(*count_frame_pixels(predictor, frames).sum(0))


def count_frame_pixels(predictor: Predictor, frames: Frames) -> np.ndarray:
    """Count the true positives, ground-truth pixels and false positives (frames, 3, C)."""
    class_count, counts = len(frames.classes), {}
    decoded = _decode_frames(frames, get_width_selector(predictor, frames))
    for (entry, frame), prediction in predict_items(predictor, decoded, lambda item: item[1].image):
        assert frame.label is not None
        predictions = compute_argmax_labels(prediction.logits, frame.label.shape)
        if entry.boxes:
            masks = rasterise_boxes(entry.boxes, *frame.label.shape)
            counts[entry.name] = _count_box_pixels(masks, predictions, class_count)
        else:
            counts[entry.name] = _count_label_pixels(frame.label, predictions, class_count)
    return torch.stack([counts[entry.name] for entry in frames.entries]).cpu().numpy()


def get_width_selector(predictor: Predictor, frames: Frames) -> WidthSelector | None:
    """Return the selector that `predict` uses, unless `frames` has a width that it does not."""
    selector = predictor.width_selector
    return selector if selector and frames.width in selector.widths else None


def _decode_frames(frames: Frames, selector: WidthSelector | None) -> Iterator[tuple[Entry, Frame]]:
    """Decode `frames` in threads. Finally raise one `InputError` that lists all invalid files."""
    splits = [replace(frames, width=width) for width in selector.widths] if selector else [frames]

    def read_frame(index: int) -> list[Frame] | str:
        try:
            return [split[index] for split in splits]
        except InputError as error:
            return str(error)

    errors = []
    decoded = prefetch_map(read_frame, range(len(frames)), torch.get_num_threads())
    for entry, variants in zip(frames.entries, decoded, strict=True):
        if isinstance(variants, str):
            errors.append(variants)
        else:
            index = selector.select_index([frame.image for frame in variants]) if selector else 0
            yield entry, variants[index]
    if errors:
        raise InputError("\n".join(errors))


def _count_label_pixels(label: np.ndarray, predictions: Tensor, class_count: int) -> Tensor:
    """Count each class's true positives, ground-truth pixels and false positives (3, C)."""
    labels = to_device(label, predictions.device)
    confusion = compute_confusion_matrix(labels, predictions, class_count)
    true_positives = confusion.diagonal()
    return torch.stack([true_positives, confusion.sum(1), confusion.sum(0) - true_positives])


def _count_box_pixels(masks: BoxMasks, predictions: Tensor, class_count: int) -> Tensor:
    """Count like `_count_label_pixels`. Only pixels outside every box can be false positives."""
    counts = predictions.new_zeros(3, class_count)
    for index, mask in masks.centres.items():
        centre = to_device(mask, predictions.device)
        counts[:2, index] = torch.stack([(centre & (predictions == index)).sum(), centre.sum()])
    outside = predictions.where(to_device(masks.outside, predictions.device), class_count)
    counts[2] = outside.flatten().bincount(minlength=class_count + 1)[:class_count]
    return counts
