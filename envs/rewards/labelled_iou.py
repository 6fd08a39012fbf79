"""The reward from the held-out `labelled` frames."""

from functools import cached_property

import numpy as np
import torch
from pydantic import PositiveInt

from ...trainers.core.registry import Choice
from ...trainers.core.seeding import make_rng
from ...trainers.data.batches import Crops
from ...trainers.data.labelled import sample_labelled_crops
from ..observation.agreement import compute_soft_iou
from .base import Reward


class LabelledIouSettings(Choice):
    crops: PositiveInt = 32
    """The number of crops for each target of the stage."""


class LabelledIou(Reward):
    """The student's soft IoU on class-balanced crops of held-out frames, fixed for a stage."""

    settings: LabelledIouSettings
    bounds = 0, 1
    needs_held_out_frames = True
    excluded_attributes = ("_batches",)

    @cached_property
    def _batches(self) -> list[Crops]:
        trainer, config = self.trainer, self.trainer.config
        held_out, rng = trainer.data.held_out, make_rng(trainer.seed, "held-out crops")
        splits = [held_out[n] for n in config.schedule[trainer.stage_index] if n in held_out]
        shape, device = (self.settings.crops, config.crop_size), trainer.student.mean.device
        return [sample_labelled_crops(split, *shape, rng).to(device) for split in splits]

    def measure(self, observation: np.ndarray) -> np.ndarray:
        images = torch.cat([batch.images for batch in self._batches])
        labels = torch.cat([batch.labels for batch in self._batches])
        return compute_soft_iou(self.trainer.student, images, labels)
