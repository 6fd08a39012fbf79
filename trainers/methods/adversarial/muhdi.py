"""MuHDi (Saporta et al., 2022): a generalist head distils a specialist and the previous model."""

import torch

from ...data.stage import Stage
from ...models import Segmenter
from ...models.copies import copy_with_shared_encoder, frozen_copy
from ...step import Step, StepResult
from ..base import Backward
from ..parts.cross_entropy import LossWeight, cross_entropy
from .advent import AdvEnt, AdvEntSettings
from .discriminators import compute_self_information
from .distillation import compute_kl_divergence, compute_pooled_distance


class MuHDiSettings(AdvEntSettings):
    previous_weight: LossWeight = 1e-5
    feature_weight: LossWeight = 1e-5


class MuHDi(AdvEnt):
    """Multi-head distillation. Stage 0 is AdvEnt; then the student's head is the generalist."""

    settings: MuHDiSettings
    specialist: Segmenter | None = None

    def begin_stage(self, stage: Stage) -> None:
        if stage.index > 0:
            self.modules["previous"] = self.previous = frozen_copy(self.student)
            if self.specialist:
                self.student.load_state_dict(self.specialist.state_dict())
            self.modules["specialist"] = self.specialist = copy_with_shared_encoder(self.student)
        super().begin_stage(stage)

    def learners(self) -> list[Segmenter]:
        return [self.student, self.specialist] if self.specialist else [self.student]

    def train_step(self, step: Step, backward: Backward) -> StepResult:
        if self.specialist is None:
            return super().train_step(step, backward)
        source, settings, adversary = step.batch["source"], self.settings, self.get_adversary()
        encoding = self.student.encode(source.images)
        specialist_output = self.specialist.decode(encoding)
        source_output = self.student.decode(encoding)
        with torch.no_grad():
            source_maps = compute_self_information(specialist_output, source.images)
            previous_encoding = self.previous.encode(source.images)
            previous_output = self.previous.decode(previous_encoding)
        losses = {"source": cross_entropy(specialist_output, source.labels)}
        divergence = compute_kl_divergence(previous_output, source_output)
        losses["previous"] = settings.previous_weight * divergence
        distance = compute_pooled_distance(previous_encoding.feature_maps, encoding.feature_maps)
        losses["features"] = settings.feature_weight * distance
        backward(losses)

        encoding = self.student.encode(self.get_target_images(step))
        specialist_output, output = self.specialist.decode(encoding), self.student.decode(encoding)
        target_maps = compute_self_information(specialist_output, source.images)
        adversarial_loss = adversary.compute_adversarial_loss(target_maps)
        losses, result = self.compute_target_losses(step, source_output, output, adversarial_loss)
        backward(losses | {"transfer": compute_kl_divergence(specialist_output, output)})
        backward({"discriminator": adversary.compute_discriminator_loss(source_maps, target_maps)})
        return result
