"""A batch of target crops that is fixed for a stage.

On newly sampled crops, sampling noise would dominate the changes in a class's score.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...trainers.models import Segmenter
from ...trainers.models.norms import freeze_running_stats, use_batch_statistics
from ...trainers.step import StepResult
from ...trainers.training.trainer import Trainer
from .agreement import compute_discriminability, compute_transferability

# In decisions. The teacher changes slowly, so its output is refreshed rarely and smoothed.
_TEACHER_INTERVAL = 4


class Candidates(NamedTuple):
    """Target crops, and the number of positions (B, C) at which each class is predicted."""

    images: Tensor
    class_counts: Tensor

    @classmethod
    def from_result(cls, result: StepResult) -> Self:
        assert result.target
        is_argmax = result.target.logits == result.target.logits.amax(1, keepdim=True)
        return cls(result.step.batch["target"].images, is_argmax.sum((2, 3)).cpu())


def select_diverse_crops(class_counts: Tensor, crop_count: int) -> list[int]:
    """Select the rows of `class_counts` (N, C) that greedily maximise Σ_c log(1 + count_c)."""
    indices: list[int] = []
    for _ in range(crop_count):
        diversity = (class_counts[indices].sum(0) + class_counts).log1p().sum(1)
        diversity[indices] = -1
        indices.append(int(diversity.argmax()))
    return indices


class Probe:
    """The fixed crops and their scores.

    `state` has `images`, `scores`, the teacher's latest probabilities (`answer`) and their moving
    average (`guide`). Checkpoints store it under these keys.
    """

    def __init__(self, trainer: Trainer, state: dict[str, Tensor]) -> None:
        self.trainer = trainer
        self.state = {name: value.to(trainer.student.mean.device) for name, value in state.items()}

    @classmethod
    def from_candidates(cls, trainer: Trainer, candidates: Sequence[Candidates]) -> Self:
        """Select one batch that covers many classes, because an absent class has no reward."""
        images, class_counts = map(torch.cat, zip(*candidates, strict=True))
        indices = select_diverse_crops(class_counts, trainer.config.batch_size)
        return cls(trainer, {"images": images[indices]})

    @property
    def scores(self) -> Tensor:
        """The latest transferability and discriminability (2, C)."""
        return self.state["scores"].cpu()

    @torch.no_grad()
    def update_scores(self, decision_index: int) -> None:
        """Recompute `scores`. `decision_index` counts from the start of the stage."""
        state, teacher = self.state, self.trainer.method.teacher
        if decision_index % _TEACHER_INTERVAL == 0:
            use_batch_statistics(teacher)
            with freeze_running_stats(teacher):
                state["answer"] = self._compute_probabilities(teacher)
        average = state.get("guide", state["answer"])
        state["guide"] = average.lerp(state["answer"], 1 / _TEACHER_INTERVAL)
        student = self._compute_probabilities(self.trainer.student.eval())
        scores = compute_transferability(student, state["guide"]), compute_discriminability(student)
        state["scores"] = torch.stack(scores)

    def _compute_probabilities(self, network: Segmenter) -> Tensor:
        output = self.trainer.executor.run_inference(network, self.state["images"])
        return output.logits.contiguous().softmax(1)
