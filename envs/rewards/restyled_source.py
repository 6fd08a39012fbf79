"""The reward from labelled source crops in the target's style."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..observation.agreement import compute_soft_iou
from .base import Reward

_CROP_COUNT = 6


class RestyledSource(Reward):
    """The student's soft IoU on fixed source crops, after the retention's `transform_source`."""

    bounds = 0, 1
    needs_source = True
    excluded_attributes = ("_crops",)

    @cached_property
    def _crops(self) -> tuple[Tensor, Tensor]:
        """The first image and label of the stage's first batches, which a resume reproduces."""
        results = map(self.trainer.forward_only, range(_CROP_COUNT))
        batches = [result.step.batch["source"] for result in results]
        images = torch.stack([batch.images[0] for batch in batches])
        return images, torch.stack([batch.labels[0] for batch in batches])

    def measure(self, observation: np.ndarray) -> np.ndarray:
        return compute_soft_iou(self.trainer.student, *self._crops)
