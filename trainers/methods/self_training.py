"""The self-training step of unsupervised domain adaptation. `recipes.py` has its settings."""

from typing import Any

import torch
from torch import Tensor

from ..data.batches import Crops, to_device
from ..data.stage import Stage
from ..data.token_frames import TokenFrames
from ..models import Output, Segmenter, compute_class_probabilities
from ..step import Mix, PseudoLabels, Step, StepResult
from .base import Backward, Context, Method
from .parts.class_balance import compute_logit_adjustment
from .parts.class_mix import apply_class_mix, get_class_orders
from .parts.cross_entropy import cross_entropy
from .parts.ema_teacher import compute_pseudo_labels, create_teacher, update_teacher
from .parts.feature_distance import FeatureDistance
from .parts.guide import GuideLabeler
from .parts.labelled_views import complete_labels, drop_superseded_labels, split_labelled_view
from .parts.masking import build_masked_view
from .parts.photometric import augment_images
from .parts.reference import ReferenceRefiner
from .parts.snapshot_teacher import SnapshotTeacher
from .parts.token_teacher import TokenTeacher
from .parts.views import View, compute_pixel_weights, forward_views, get_pixel_factors
from .parts.visibility import boost_visibility
from .recipes import SelfTrainingSettings


class SelfTraining(Method):
    """Training on pseudo-labels with ClassMix. A source-free step trains on unmixed targets."""

    settings: SelfTrainingSettings
    inputs = ("target",)
    mixes = uses_labelled_frames = True
    compilable_methods = ("compute_view_loss",)

    def __init__(self, settings: SelfTrainingSettings, context: Context) -> None:
        super().__init__(settings, context)
        student, class_names = context.student, context.class_names
        # Without source class frequencies, keep the offsets of the `start` model.
        self._offsets = student.logit_offsets.flatten() * bool(settings.logit_adjustment)
        if context.class_frequencies is not None:
            offsets = compute_logit_adjustment(context.class_frequencies, settings.logit_adjustment)
            self._offsets = to_device(offsets, student.mean.device)
        self.feature_distance = FeatureDistance(settings, context)
        self.refiner: ReferenceRefiner | None = None
        if settings.reference_refinement:
            self.refiner = ReferenceRefiner(settings, class_names, student.mean.device)

    def train_step(self, step: Step, backward: Backward) -> StepResult:
        settings, original_step = self.settings, step
        if self.refiner:
            step = self.refiner.sample_reference_step(step)
        uses_reference = step is not original_step
        source, target = step.batch.get("source"), step.batch["target"]

        with torch.no_grad():
            # Pseudo-labels come from the EMA teacher, a snapshot or a guide.
            target_output, probabilities = self._compute_teacher_outputs(target)
            pseudo = compute_pseudo_labels(probabilities, target.valid, settings)
            if self.labeler and not uses_reference:
                pseudo = self.labeler.get_pseudo_labels(target, self.student.classes)
            pseudo = self.retention.refine(pseudo, StepResult(step, target=target_output))
            if self._stage.labelled:
                pseudo = drop_superseded_labels(pseudo, target, self._stage)
            if (rates := step.weighting.keep_rates) is not None:
                kept = pseudo.weights * get_pixel_factors(pseudo.labels, rates)
                pseudo = pseudo._replace(weights=kept)

            # Views: the source, its top-ranked classes pasted onto the target, the masked target,
            # the unmixed target and the labelled target frames.
            views = {"source": View(source.images, source.labels)} if source else {}
            images = self.retention.transform_target(target.images, step)
            if settings.visibility_boost:
                boosted_images = boost_visibility(images)
                views["boosted_mix"], _ = self._build_mix_view(boosted_images, pseudo, step)
            views["mix"], mix = self._build_mix_view(images, pseudo, step)
            unmixed = View(images, pseudo.labels, pseudo.weights)
            if settings.masking:
                views["masked"] = build_masked_view(unmixed, step, settings, self.student.mean)
            if settings.target_view:
                views["target"] = self._augment_view(unmixed, step, "target colours")
            if labelled := step.batch.get("labelled"):
                views |= self._build_labelled_views(labelled, step)

        # The student trains on each view, with the class weights of the agent's action.
        source_output = None
        for outputs in forward_views(self.student, views, self.batch_views):
            losses = {}
            for name, (encoding, output) in outputs.items():
                view = views[name]
                weights = compute_pixel_weights(view, step.weighting)
                losses[name] = self.compute_view_loss(output, view.labels, weights)
                if name == "source":
                    source_output = output.detach()
                    if settings.feature_distance:
                        distance = self.feature_distance.compute_loss(view, encoding)
                        losses["feature_distance"] = settings.feature_distance * distance
            backward(losses)
            # Release the activations before the next view's forward pass, where memory peaks.
            del outputs, encoding, output

        # The output on a clear-weather reference must not enter the target's statistics.
        reported_output = None if uses_reference else target_output
        return StepResult(original_step, source_output, reported_output, pseudo, mix)

    def compute_view_loss(self, output: Output, labels: Tensor, weights: Tensor | None) -> Tensor:
        settings = self.settings
        return cross_entropy(output, labels, weights, settings.visibility_boost, settings.dice)

    def _compute_teacher_outputs(self, target: Crops) -> tuple[Output, Tensor]:
        """Return the teacher's output on `target`, and the class probabilities to train on."""
        images, references = target.images, target.references
        if self.settings.visibility_boost:
            images = boost_visibility(images)
        if not self.refiner or references is None:
            output = self.teacher(images)
            return output, compute_class_probabilities(output, target.labels)
        joint_output = self.teacher(torch.cat([images, references]))
        probabilities = compute_class_probabilities(joint_output, images)
        output = Output(joint_output.logits[: len(images)], joint_output.features[: len(images)])
        return output, self.refiner.refine_predictions(images, references, probabilities)

    def _build_mix_view(
        self, images: Tensor, pseudo: PseudoLabels, step: Step
    ) -> tuple[View, Mix | None]:
        view, mix = View(images, pseudo.labels, pseudo.weights), None
        if source := step.batch.get("source"):
            orders = get_class_orders(step, len(images), self.student.classes)
            mix = apply_class_mix(source, images, pseudo, orders, step.weighting.pasted_share)
            view = View(mix.images, mix.labels, mix.weights)
        return self._augment_view(view, step, "mix colours"), mix

    def _build_labelled_views(self, crops: Crops, step: Step) -> dict[str, View]:
        _, probabilities = self._compute_teacher_outputs(crops)
        valid = torch.ones_like(crops.valid)
        view = complete_labels(crops, compute_pseudo_labels(probabilities, valid, self.settings))
        return split_labelled_view(self._augment_view(view, step, "labelled colours"), self._stage)

    def _augment_view(self, view: View, step: Step, seed_name: str) -> View:
        images = augment_images(view.images, self.settings.jitter, step.draws(seed_name))
        return view._replace(images=images)

    @classmethod
    def get_inputs(cls, settings: SelfTrainingSettings) -> tuple[str, ...]:
        return (*cls.inputs, "reference") if settings.reference_refinement else cls.inputs

    @property
    def teacher(self) -> Segmenter:
        return self._teacher

    @property
    def logit_offsets(self) -> Tensor:
        return self._offsets

    @property
    def rare_class_temperature(self) -> float | None:
        return self.settings.rare_class_temperature

    @property
    def recalibrates_without_source(self) -> bool:
        has_other_labels = self.context.guide or self.retention.refines_labels
        return self.settings.source_free_mode == "recalibration" and not has_other_labels

    def networks(self) -> list[Segmenter]:
        if self.settings.feature_distance and self._stage.source:
            return [*super().networks(), self.feature_distance.get_anchor()]
        return super().networks()

    def begin_stage(self, stage: Stage) -> None:
        self._stage, guide, rounds = stage, self.context.guide, self.settings.rounds
        self.modules["teacher"] = self._teacher = create_teacher(self.student)
        targets = [target.frames for target in stage.targets]
        self.labeler = GuideLabeler(guide, targets) if guide else None
        self._snapshot_steps = {index * stage.steps // rounds for index in range(rounds)}

    def begin_step(self, number: int) -> None:
        update_teacher(self.teacher, self.student, number, self.settings.teacher_decay)
        if number in self._snapshot_steps and not self.context.guide:
            self.labeler = self._create_snapshot_teacher()

    def _create_snapshot_teacher(self) -> SnapshotTeacher:
        has_tokens = isinstance(self._stage.targets[0].frames, TokenFrames)
        teacher_class = TokenTeacher if has_tokens else SnapshotTeacher
        return teacher_class(self.teacher, self.student, self._stage)

    def state_dict(self) -> dict[str, Any]:
        state = {"modules": super().state_dict(), "anchor": self.feature_distance.state_dict()}
        if isinstance(self.labeler, SnapshotTeacher):
            state["snapshot"] = self.labeler.network.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A `dacs` checkpoint of format 1 or 2 holds the modules at the top level.
        super().load_state_dict(state.get("modules", state))
        self.feature_distance.load_state_dict(state.get("anchor"))
        if "snapshot" in state:
            self.labeler = self._create_snapshot_teacher()
            self.labeler.network.load_state_dict(state["snapshot"])
