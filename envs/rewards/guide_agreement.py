"""The reward from agreement with a stronger model's predictions."""

import math
from functools import cached_property

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from ...trainers.core.paths import Location
from ...trainers.core.registry import Choice
from ...trainers.methods.parts.guide import GuideLabeler
from ...trainers.training.guide import open_guide
from ..observation.agreement import compute_soft_iou
from .base import Reward


class GuideAgreementSettings(Choice):
    guide: Location
    """A trained model that is used for the reward only, unlike the run's `guide`."""
    crops: PositiveInt = 16


class GuideAgreement(Reward):
    """The student's soft IoU with a guide's labels, on target crops that are fixed for a stage."""

    settings: GuideAgreementSettings
    bounds = 0, 1
    excluded_attributes = ("_crops",)

    @cached_property
    @torch.no_grad()
    def _crops(self) -> tuple[Tensor, Tensor]:
        """The images and guide labels of the stage's first batches, which a resume reproduces."""
        trainer, crop_count = self.trainer, self.settings.crops
        guide = open_guide(self.settings.guide, trainer.config)
        labeler, class_count = GuideLabeler(guide, trainer.loader.targets), trainer.student.classes
        step_indices = range(math.ceil(crop_count / trainer.config.batch_size))
        batches = [trainer.sample_step(None, index).batch["target"] for index in step_indices]
        labels = torch.cat([labeler.get_pseudo_labels(b, class_count).labels for b in batches])
        return torch.cat([batch.images for batch in batches])[:crop_count], labels[:crop_count]

    def measure(self, observation: np.ndarray) -> np.ndarray:
        return compute_soft_iou(self.trainer.student, *self._crops)
