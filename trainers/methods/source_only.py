"""Supervised training on the source domain only."""

from ..step import Step, StepResult
from .base import Backward, Method
from .parts.cross_entropy import cross_entropy


class SourceOnly(Method):
    inputs = ("source",)
    dice = 0.0
    """The weight of the Dice loss, which `balanced_source` sets in the source stage."""

    def train_step(self, step: Step, backward: Backward) -> StepResult:
        source = step.batch["source"]
        output = self.student(source.images)
        backward({"source": cross_entropy(output, source.labels, dice=self.dice)})
        return StepResult(step, source=output.detach())
