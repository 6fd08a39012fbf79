"""AdvEnt (Vu et al., 2019): adversarial matching of target and source entropy maps."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from ...data.stage import Stage
from ...models import Output, Segmenter, compute_class_probabilities
from ...step import Step, StepResult
from ..base import Backward, Losses, Method
from ..parts.cross_entropy import LossWeight, cross_entropy
from ..parts.ema_teacher import (
    TeacherSettings,
    compute_pseudo_labels,
    create_teacher,
    update_teacher,
)
from .discriminators import Adversary, compute_self_information


class AdvEntSettings(TeacherSettings):
    adversarial_weight: LossWeight = 0.001
    discriminator_rate: Annotated[float, Field(gt=0, le=1)] = 1e-4


class AdvEnt(Method):
    """AdvEnt, plus an EMA teacher and a pseudo-label loss if the retention refines labels."""

    settings: AdvEntSettings
    _teacher: Segmenter | None = None

    @property
    def teacher(self) -> Segmenter:
        return self._teacher or self.student

    def begin_stage(self, stage: Stage) -> None:
        names = self._adversary_names = self.get_adversary_names(stage)
        for name in names:
            if name not in self.modules:
                self.modules[name] = Adversary(self.student)
        for name, module in list(self.modules.items()):
            if isinstance(module, Adversary) and name not in names:
                del self.modules[name]
        if self.retention.refines_labels:
            self.modules["teacher"] = self._teacher = create_teacher(self.student)

    def get_adversary_names(self, stage: Stage) -> list[str]:
        """Return the adversaries of `stage`. A name from the previous stage keeps its weights."""
        return ["adversary"]

    def get_adversary(self, name: str = "adversary") -> Adversary:
        return self.modules[name]  # type: ignore[return-value]

    def new_optimizers(self) -> list[torch.optim.Optimizer]:
        adversaries = torch.nn.ModuleList(map(self.get_adversary, sorted(self._adversary_names)))
        learning_rate = self.settings.discriminator_rate
        return [
            torch.optim.Adam(adversaries.parameters(), learning_rate, betas=(0.9, 0.99), fused=True)
        ]

    def begin_step(self, number: int) -> None:
        if self._teacher:
            update_teacher(self._teacher, self.student, number, self.settings.teacher_decay)

    def train_step(self, step: Step, backward: Backward) -> StepResult:
        adversary = self.get_adversary()
        source_output, source_maps = self.train_on_source(step, backward)
        output = self.student(self.get_target_images(step))
        target_maps = compute_self_information(output, step.batch["target"].images)
        adversarial_loss = adversary.compute_adversarial_loss(target_maps)
        losses, result = self.compute_target_losses(step, source_output, output, adversarial_loss)
        backward(losses)
        backward({"discriminator": adversary.compute_discriminator_loss(source_maps, target_maps)})
        return result

    def train_on_source(self, step: Step, backward: Backward) -> tuple[Output, list[Tensor]]:
        """Backpropagate the source loss. Return the output and its self-information maps."""
        source = step.batch["source"]
        output = self.student(source.images)
        backward({"source": cross_entropy(output, source.labels)})
        with torch.no_grad():
            return output, compute_self_information(output, source.images)

    def get_target_images(self, step: Step) -> Tensor:
        return self.retention.transform_target(step.batch["target"].images, step)

    def compute_target_losses(
        self, step: Step, source_output: Output, output: Output, adversarial_loss: Tensor
    ) -> tuple[Losses, StepResult]:
        """Compute the target losses, given the student's `output` on `get_target_images(step)`."""
        losses = {"adversarial": self.settings.adversarial_weight * adversarial_loss}
        if not self._teacher:
            return losses, StepResult(step, source_output.detach(), output.detach())
        target = step.batch["target"]
        with torch.no_grad():
            teacher_output = self._teacher(target.images)
            result = StepResult(step, source_output.detach(), teacher_output)
            probabilities = compute_class_probabilities(teacher_output, target.images)
            pseudo = compute_pseudo_labels(probabilities, target.valid, self.settings)
            pseudo = self.retention.refine(pseudo, result)
        losses["pseudo_label"] = cross_entropy(output, pseudo.labels, pseudo.weights)
        return losses, result._replace(pseudo=pseudo)
