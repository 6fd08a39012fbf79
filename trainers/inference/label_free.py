"""The label-free score: consistency of a predictor between two views of an image."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.batches import to_image_tensor
from ..data.frames import Frames, select_evenly_spaced
from ..models import resize_maps
from .evaluation import compute_confusion_matrix
from .metrics import compute_class_iou
from .predictor import Predictor, compute_argmax_labels, compute_image_logits

_MAX_FRAMES = 8
_MIRROR_SCALE = 0.75


class ViewPredictions(NamedTuple):
    """The predictions for an image and, flipped back, for its downscaled mirror image."""

    logits: Tensor
    """(1, C, h, w), for the original image."""
    labels: Tensor
    """(H, W)."""
    mirror_labels: Tensor

    def compute_confusion_matrix(self) -> Tensor:
        """Return (C, C) pixel counts, with `labels` in the rows and `mirror_labels` in columns."""
        return compute_confusion_matrix(self.labels, self.mirror_labels, self.logits.shape[1])


@torch.no_grad()
def predict_views(predictor: Predictor, pixels: np.ndarray) -> ViewPredictions:
    image, size = to_image_tensor(pixels[None], predictor.device), pixels.shape[:2]
    mirrored = resize_maps(image.flip(3), [round(length * _MIRROR_SCALE) for length in size])
    network = predictor.select_network(image)
    logits = compute_image_logits(network, image)
    mirror_labels = compute_argmax_labels(compute_image_logits(network, mirrored).flip(3), size)
    return ViewPredictions(logits, compute_argmax_labels(logits, size), mirror_labels)


def compute_consistency_score(predictor: Predictor, frames: Frames) -> float:
    """Return the mIoU between the predictions for `frames` and for their downscaled mirror images.

    A class that is never predicted counts as 0, so a constant prediction has a low score.
    """
    images = (frames[index].image for index in select_evenly_spaced(frames, _MAX_FRAMES))
    matrices = [predict_views(predictor, image).compute_confusion_matrix() for image in images]
    class_iou = compute_class_iou(torch.stack(matrices).sum(0).cpu().numpy())
    return sum(iou or 0 for iou in class_iou) / len(class_iou)
