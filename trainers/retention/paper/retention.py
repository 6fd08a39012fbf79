"""Domain knowledge retention, as published by Yang et al. (AAAI 2024)."""

from typing import Annotated, Any, Literal

import torch
from pydantic import AfterValidator, Field, NonNegativeFloat
from torch import Tensor

from ...core.errors import InputError
from ...core.registry import Choice
from ...core.settings import Fraction, validate_ascending_bounds
from ...data.batches import to_device
from ...data.classes import IGNORE
from ...data.stage import Stage
from ...distributed.shards import count_batch_rows, select_shard
from ...models import Output, Segmenter, compute_class_probabilities
from ...models.copies import frozen_copy
from ...models.norms import freeze_running_stats, use_batch_statistics
from ...models.prototypes import RunningMeans
from ...step import PseudoLabels, Step, StepResult
from ..base import Retention, RetentionState
from ..fourier import compose, compute_mean_amplitude, sample_regions
from .acquisition import blend_labels, feature_weights, model_weights

AreaFraction = Annotated[float, Field(gt=0, le=1)]


class PaperSettings(Choice):
    model_weights: bool = True
    feature_weights: bool = True
    blending: bool = True
    replay: bool = True
    alpha: tuple[Fraction, Fraction] = (0.8, 0.2)
    """The previous teacher's weight in equation 2, at the start and the end of a stage."""
    volume: Annotated[
        tuple[NonNegativeFloat, NonNegativeFloat], AfterValidator(validate_ascending_bounds)
    ] = (
        0.2,
        1.2,
    )
    region: Annotated[
        tuple[AreaFraction, AreaFraction], AfterValidator(validate_ascending_bounds)
    ] = (1 / 9, 1 / 4)
    """The range of a replay region's area fraction: 1/3 to 1/2 of the image's side, squared."""
    replay_chance: Fraction = 1.0
    """The probability that an earlier domain is replayed on an image."""
    previous_statistics: Literal["batch", "stored"] = "batch"
    """The previous teacher's BatchNorm statistics: those of the batch, or the stored ones."""
    prototype_decay: Fraction = 0.95


class PaperRetention(Retention):
    """The paper's retention. The first stage has no previous teacher, and trains like `none`."""

    settings: PaperSettings
    refines_labels = True

    def __init__(self, settings: PaperSettings, student: Segmenter) -> None:
        super().__init__(settings, student)
        self.previous_teacher: Segmenter | None = None
        self.weather_vectors: list[Tensor] = []
        self.source_prototypes = RunningMeans(
            student.classes, student.feature_width, settings.prototype_decay, student.mean.device
        )

    def begin_stage(self, stage: Stage) -> None:
        for vector in self.weather_vectors:
            height, width = stage.targets[0].crop
            if vector.shape[1:] != (height, width // 2 + 1):
                raise InputError(
                    f"crop: [{height}, {width}] differs from the crop size of the spectra stored "
                    f"in `start`, about [{vector.shape[1]}, {2 * vector.shape[2] - 2}]"
                )

    def refine(self, pseudo: PseudoLabels, result: StepResult) -> PseudoLabels:
        step, settings = result.step, self.settings
        if self.previous_teacher is None:
            return pseudo
        labels, weights, current = pseudo
        if settings.feature_weights and result.target:
            weights = weights * self._compute_feature_weights(result.target.features, labels)
        if settings.model_weights or settings.blending:
            target = step.batch["target"]
            output = self._run_previous_teacher(self.previous_teacher, target.images)
            previous = compute_class_probabilities(output, labels)
            if settings.model_weights:
                initial_alpha, final_alpha = settings.alpha
                alpha = initial_alpha + (final_alpha - initial_alpha) * step.progress
                weights = weights * model_weights(current, previous, alpha)
            if settings.blending:
                previous_labels = previous.max(1).indices.masked_fill(~target.valid, IGNORE)
                blend_weights = self._compute_feature_weights(output.features, previous_labels)
                labels = blend_labels(current, previous, blend_weights).masked_fill(
                    ~target.valid, IGNORE
                )
        return PseudoLabels(labels, weights, current)

    def end_step(self, result: StepResult) -> None:
        if result.source:
            labels = result.step.batch["source"].labels
            self.source_prototypes.update(result.source.features, labels)

    def _run_previous_teacher(self, teacher: Segmenter, images: Tensor) -> Output:
        # With running statistics from another domain the teacher makes high-confidence errors,
        # which dominate pseudo-label blending.
        if self.settings.previous_statistics == "batch":
            use_batch_statistics(teacher)
        with freeze_running_stats(teacher):
            return teacher(images)

    def _compute_feature_weights(self, features: Tensor, labels: Tensor) -> Tensor:
        prototypes = self.source_prototypes
        return feature_weights(features, labels, prototypes.means, prototypes.observed_mask)

    def transform_target(self, images: Tensor, step: Step) -> Tensor:
        batch_size, (height, width) = count_batch_rows(len(images)), images.shape[2:]
        rng = step.draws("replay")
        for amplitude in self.weather_vectors:
            volume = to_device(rng.uniform(*self.settings.volume, batch_size), images.device)
            region = sample_regions(batch_size, (height, width), self.settings.region, rng)
            if (probability := self.settings.replay_chance) < 1:
                region[rng.random(batch_size) >= probability] = False
            region_mask = to_device(select_shard(region), images.device)
            images = compose(images, amplitude, select_shard(volume), region_mask)
        return images

    def end_stage(self, stage: Stage, teacher: Segmenter) -> None:
        self.previous_teacher = frozen_copy(teacher)
        if self.settings.replay:
            self.weather_vectors += [
                compute_mean_amplitude(target.iterate_crops()) for target in stage.targets
            ]

    def remember(self, unfinished: Stage | None) -> tuple[Segmenter, RetentionState]:
        memory: RetentionState = {"source_prototypes": self.source_prototypes.state_dict()}
        if self.previous_teacher:
            memory["teacher"] = self.previous_teacher.state_dict()
        if self.weather_vectors:
            memory["weather_vectors"] = torch.stack(self.weather_vectors)
        return self.student, memory

    def recall(self, network: Segmenter, memory: RetentionState) -> None:
        """Restore the previous teacher, or use the student if `memory` contains no teacher."""
        self.previous_teacher = frozen_copy(self.student)
        if "teacher" in memory:
            self.previous_teacher.load_state_dict(memory["teacher"])
            self.source_prototypes.load_state_dict(memory["source_prototypes"])
        if self.settings.replay:
            self.weather_vectors = list(memory.get("weather_vectors", ()))

    def state_dict(self) -> dict[str, Any]:
        return {
            "previous_teacher": self.previous_teacher and self.previous_teacher.state_dict(),
            "weather_vectors": self.weather_vectors,
            "source_prototypes": self.source_prototypes.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.previous_teacher = None
        if state["previous_teacher"]:
            self.previous_teacher = frozen_copy(self.student)
            self.previous_teacher.load_state_dict(state["previous_teacher"])
        device = self.student.mean.device
        self.weather_vectors = [vector.to(device) for vector in state["weather_vectors"]]
        self.source_prototypes.load_state_dict(state["source_prototypes"])
