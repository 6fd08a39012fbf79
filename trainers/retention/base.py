"""The interface between the trainer and a retention method."""

from typing import Any, ClassVar

from torch import Tensor

from ..core.registry import Choice
from ..data.batches import Crops
from ..data.stage import Stage
from ..models import Segmenter
from ..step import PseudoLabels, Step, StepResult
from .recalibration import compute_recalibrated_stats

RetentionState = dict[str, Any]
"""A nested dict of tensors that is saved in the model file."""


class Retention:
    """Hooks that transform training inputs and handle stage events."""

    settings: Choice
    refines_labels: ClassVar[bool] = False
    """Whether `refine` requires pseudo-labels. A method without a teacher then adds one."""

    def __init__(self, settings: Choice, student: Segmenter) -> None:
        self.settings = settings
        self.student = student

    def begin_stage(self, stage: Stage) -> None:
        """Prepare for `stage`. Also called after `load_state_dict` when a run resumes."""

    def transform_source(self, source: Crops, step: Step) -> Crops:
        """Return the labelled crops to train on. ClassMix skips those beyond the batch size."""
        return source

    def transform_target(self, images: Tensor, step: Step) -> Tensor:
        """Return the student's target crops. The teacher labels the untransformed `images`."""
        return images

    def refine(self, pseudo: PseudoLabels, result: StepResult) -> PseudoLabels:
        """Return the pseudo-labels and pixel weights. `result.target` is the teacher's output."""
        return pseudo

    def end_step(self, result: StepResult) -> None:
        """Update the state after an optimiser step."""

    def end_stage(self, stage: Stage, teacher: Segmenter) -> None:
        """Update the state after `stage`, whose target images are unavailable afterwards."""
        if stage.recalibrates:
            statistics = compute_recalibrated_stats(self.student, stage.targets)
            self.student.load_state_dict(statistics, strict=False)

    def remember(self, unfinished: Stage | None) -> tuple[Segmenter, RetentionState]:
        """Return the network and state to score and save. `unfinished` is the stage in progress."""
        return self.student, {}

    def recall(self, network: Segmenter, memory: RetentionState) -> None:
        """Restore the `network` and `memory` that `remember` returned for the `start` model."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
