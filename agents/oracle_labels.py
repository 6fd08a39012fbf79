"""Class rankings and logit offsets that are computed from ground-truth labels."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..trainers.data.classes import IGNORE
from ..trainers.data.frames import Frames, select_evenly_spaced
from ..trainers.inference.evaluation import compute_confusion_matrix
from ..trainers.inference.metrics import ClassScores, compute_class_iou
from ..trainers.inference.predictor import Predictor

_PIXELS_PER_FRAME = 1000
_STEP_COUNT, _LEARNING_RATE, _INVERSE_TEMPERATURE = 30, 0.25, 3.0
# Keeps an offset that does not affect the IoU at zero.
_L2_PENALTY = 0.01


class LabelledPixels(NamedTuple):
    """Logits (C, N) and labels (N,) at sampled pixels, for scoring offsets without the model."""

    logits: Tensor
    labels: Tensor

    @classmethod
    def from_splits(cls, predictor: Predictor, splits: Iterable[Frames], frame_count: int) -> Self:
        rng, logit_samples, label_samples = torch.Generator().manual_seed(0), [], []
        for split in splits:
            for index in select_evenly_spaced(split, frame_count):
                frame = split[index]
                points = 2 * torch.rand(1, 1, _PIXELS_PER_FRAME, 2, generator=rng) - 1
                label = torch.tensor(frame.label)[None, None].float()
                logits = predictor.compute_logits(frame.image).cpu()
                logit_samples.append(_sample_points(logits, points, "bilinear"))
                label_samples.append(_sample_points(label, points, "nearest")[0])
        labels = torch.cat(label_samples).long()
        return cls(torch.cat(logit_samples, 1)[:, labels != IGNORE], labels[labels != IGNORE])

    def compute_iou(self) -> ClassScores:
        confusion = compute_confusion_matrix(self.labels, self.logits.argmax(0), len(self.logits))
        return compute_class_iou(confusion.numpy())

    def rank_classes(self) -> np.ndarray:
        """Sort the class ids by ascending IoU, with absent classes last."""
        scores = [np.inf if iou is None else iou for iou in self.compute_iou()]
        return np.argsort(scores, kind="stable")

    @torch.enable_grad()
    def optimize_offsets(self) -> np.ndarray:
        """Return the logit offsets (C,) that maximise a soft mIoU, by gradient ascent."""
        one_hot = F.one_hot(self.labels, len(self.logits)).T.float()
        offsets = torch.zeros(len(one_hot), 1, requires_grad=True)
        optimizer = torch.optim.Adam([offsets], _LEARNING_RATE, betas=(0.7, 0.99))
        for _ in range(_STEP_COUNT):
            probabilities = (_INVERSE_TEMPERATURE * (self.logits + offsets)).softmax(0)
            intersection = (probabilities * one_hot).sum(1)
            soft_iou = intersection / (probabilities.sum(1) + one_hot.sum(1) - intersection + 1)
            optimizer.zero_grad()
            (_L2_PENALTY * offsets.square() - soft_iou[:, None]).mean().backward()
            optimizer.step()
        return offsets.detach()[:, 0].numpy()


def _sample_points(maps: Tensor, points: Tensor, mode: str) -> Tensor:
    return F.grid_sample(maps, points, mode, "border", align_corners=False)[0, :, 0]
