"""The `squall` retention: training on restyled source crops, and one expert for each domain."""

from functools import partial
from typing import Any

import numpy as np
import torch
from pydantic import model_validator
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...core.errors import InputError
from ...core.registry import Choice
from ...core.settings import Fraction, compute_digest
from ...data.batches import Crops, is_token_batch, to_device
from ...data.cache import Arrays
from ...data.stage import DomainSample, Stage
from ...data.token_frames import TokenFrames
from ...inference.evaluation import compute_confusion_matrix
from ...inference.metrics import compute_class_iou, compute_optional_mean
from ...inference.router import DomainSignature, decode_name, encode_name, fit_signature
from ...models import Segmenter
from ...models.copies import (
    copy_for_inference,
    copy_with_overrides,
    frozen_copy,
    get_trainable_parameters,
)
from ...models.norms import compute_running_stats, copy_running_stats
from ...models.prototypes import downsample_labels
from ...step import Step
from ..base import Retention, RetentionState
from ..fourier import compute_mean_amplitude
from ..recalibration import compute_recalibrated_stats
from .domain_statistics import estimate_statistics_weight
from .low_rank import WeightDelta, compress_deltas, expand_delta
from .predictor import CLEAR_EXPERT, FIRST_TARGET_EXPERT, list_experts
from .restyling import restyle_images
from .source_augmentation import compute_descriptor_shifts, simulate_cameras
from .token_shift import compute_delta_scale, sample_token_shift

_NO_DELTA = torch.tensor(-1)
_STATISTICS_IMAGE_COUNT, _SHIFT_IMAGE_COUNT = 16, 8
# Reserved in the budget for an expert's name and its part of `descriptor_shifts`.
_METADATA_ELEMENT_COUNT = 138
# In mIoU on source crops, which favour the source-trained weights because those trained on them.
_MAX_CLEAR_LOSS = 2.0
# A head on cached tokens converges in source training, so a smaller gain is sampling noise.
_MIN_HEAD_GAIN = 5.0


class SquallSettings(Choice):
    restyled_share: Fraction = 0.5
    """The fraction of source crops that are restyled."""
    own_statistics: Fraction | None = None
    """The weight of a domain's BatchNorm statistics. `None` estimates it from the images."""
    budget: Fraction = 0.1
    """The stored size of one expert, as a fraction of the network's. 0 stores no weights."""
    soft_routing: bool = True
    """Whether to accept clear images of other cameras, and blend two similarly likely experts."""

    @model_validator(mode="before")
    @classmethod
    def _reject_upgrade(cls, values: Any) -> Any:
        if isinstance(values, dict) and "upgrade" in values:
            raise InputError(
                "`upgrade` was removed because it lowered the scores of earlier targets; "
                "delete the key, which gives the behaviour of `upgrade: 0`"
            )
        return values


class SquallRetention(Retention):
    """One continually trained student, from which each stage stores an immutable expert."""

    settings: SquallSettings

    def __init__(self, settings: SquallSettings, student: Segmenter) -> None:
        super().__init__(settings, student)
        self.base = frozen_copy(student)
        self.memory: RetentionState = {}

    def begin_stage(self, stage: Stage) -> None:
        self._stage = stage
        if stage.source and not isinstance(stage.source.frames, TokenFrames):
            source_amplitude, *target_amplitudes = (
                compute_mean_amplitude(domain.iterate_crops()).clamp_min(1e-6)
                for domain in (stage.source, *stage.targets)
            )
            self.amplitude_ratios = torch.stack(target_amplitudes) / source_amplitude

    @torch.no_grad()
    def transform_source(self, source: Crops, step: Step) -> Crops:
        """Restyle the first crops, and append their originals to keep training on clear images."""
        rng, target, (images, labels, *_) = step.draws("restyle"), step.batch["target"], source
        if not (count := int(self.settings.restyled_share * len(images) + rng.random())):
            return source
        # Reversed, so that ClassMix does not paste a restyled crop onto its own style image.
        style_images, domains = target.images.flip(0)[:count], target.domains[::-1][:count]
        if is_token_batch(images):
            shifts = np.stack([sample_token_shift(self._stage, index, rng) for index in domains])
            shifted = images[:count] + to_device(shifts, images.device)[..., None, None]
            return Crops(torch.cat([shifted, images[count:]]), labels)
        ratio = self.amplitude_ratios[to_device(domains.copy(), images.device)]
        restyled = restyle_images(images[:count], style_images, ratio, rng)
        return Crops(
            torch.cat([restyled, images[count:], images[:count]]),
            torch.cat([labels, labels[:count]]),
        )

    def end_stage(self, stage: Stage, teacher: Segmenter) -> None:
        self.memory = self._build_memory(stage)

    def remember(self, unfinished: Stage | None) -> tuple[Segmenter, RetentionState]:
        memory = self._build_memory(unfinished) if unfinished else self.memory
        return self.base, memory

    def recall(self, network: Segmenter, memory: RetentionState) -> None:
        if "experts" in memory:
            self.base, self.memory = network, memory

    @torch.no_grad()
    def _build_memory(self, stage: Stage) -> RetentionState:
        """Return `memory` with the student's weights as the general and `stage`'s target experts.

        A target that already has an expert, from the `start` model, replaces that expert,
        unless `stage` only recalibrates.
        """
        if stage.starts_untrained:
            # The difference from a random head has full rank, so `budget` would truncate it.
            self.base = frozen_copy(self.student)
        previous = list_experts(self.memory)
        delta_key = torch.tensor(max([len(previous), *(int(old["stage"]) + 1 for old in previous)]))
        signatures = [fit_signature(target.iterate_images()) for target in stage.targets]
        deltas = self._compress_student(signatures[0], compute_delta_scale(stage))
        statistics = copy_running_stats(self.student if deltas else self.base)
        statistics["logit_offsets"] = self.student.logit_offsets.clone()
        base = dict(self.base.named_parameters())
        weights = {name: base[name] + expand_delta(deltas[name], base[name]) for name in deltas}
        network = copy_for_inference(copy_with_overrides(self.base, weights | statistics))

        # A source-free stage keeps the previous clear expert.
        clear = previous[CLEAR_EXPERT] if previous else {"stage": _NO_DELTA}
        if stage.source:
            clear = self._build_clear_expert(network, delta_key, stage.source)
        names = set(stage.target_names)
        if stage.recalibrates:
            names -= {decode_name(expert["name"]) for expert in previous if "name" in expert}
        experts: list[RetentionState] = [{"stage": delta_key, "statistics": statistics}, clear] + [
            expert
            for expert in previous[FIRST_TARGET_EXPERT:]
            if "name" not in expert or decode_name(expert["name"]) not in names
        ]
        for name, target, signature in zip(
            stage.target_names, stage.targets, signatures, strict=True
        ):
            if name in names:
                expert = {"stage": delta_key, "name": encode_name(name), "signature": signature}
                expert["statistics"] = self._compute_statistics(network, target, stage.recalibrates)
                experts.append(expert)

        all_deltas = self.memory.get("changes", {}) | {str(int(delta_key)): deltas}
        used_keys = {str(int(expert["stage"])) for expert in experts}
        memory = self.memory | self._get_routing_state(stage.source)
        memory["changes"] = {key: all_deltas[key] for key in all_deltas if key in used_keys}
        memory["experts"] = {str(index): expert for index, expert in enumerate(experts)}
        return memory

    def _get_routing_state(self, source: DomainSample | None) -> RetentionState:
        state: RetentionState = {}
        if source:
            # The simulations take seconds and depend only on the frames, so runs share them.
            key = compute_digest(
                "routing state", source.frames.get_fingerprint(), source.device.type
            )
            arrays = source.frames.cache.fetch_arrays(key, partial(_simulate_domain_shifts, source))
            tensors = {name: to_device(arrays[name], source.device) for name in sorted(arrays)}
            state["descriptor_shifts"] = tensors.pop("descriptor_shifts")
            if self.settings.soft_routing:
                state["other_cameras"] = tensors
        return state | ({"blends": torch.tensor(True)} if self.settings.soft_routing else {})

    def _build_clear_expert(
        self, network: Segmenter, delta_key: Tensor, source: DomainSample
    ) -> RetentionState:
        """Select the weights of `network` or the source-trained weights, by their source mIoU."""
        statistics = self._compute_statistics(network, source)
        batches = list(source.iterate_batches())
        adapted_miou = _compute_crop_miou(copy_with_overrides(network, statistics), batches)
        expert = {"stage": delta_key, "statistics": statistics}
        max_loss = -_MIN_HEAD_GAIN if is_token_batch(batches[0].images) else _MAX_CLEAR_LOSS
        if _compute_crop_miou(self.base, batches) - adapted_miou > max_loss:
            expert = {"stage": _NO_DELTA}
        return expert | {"signature": fit_signature(source.iterate_images())}

    def _compute_statistics(
        self, network: Segmenter, domain: DomainSample, recalibrates: bool = False
    ) -> RetentionState:
        """Interpolate between the BatchNorm statistics of `network` and those of `domain`."""
        offsets = {"logit_offsets": network.logit_offsets}
        if (weight := self.settings.own_statistics) is None:
            if recalibrates:
                return compute_recalibrated_stats(network, [domain]) | offsets
            images = domain.iterate_images(_STATISTICS_IMAGE_COUNT)
            weight = estimate_statistics_weight(network, images)
        trained = copy_running_stats(network)
        measured = compute_running_stats(network, domain.iterate_crops())
        statistics = {name: trained[name].lerp(measured[name], weight) for name in trained}
        return statistics | offsets

    def _compress_student(self, signature: DomainSignature, scale: float) -> dict[str, WeightDelta]:
        if not self.settings.budget:
            return {}
        base = dict(self.base.named_parameters())
        budget = int(self.settings.budget * sum(map(Tensor.numel, base.values())))
        # The general, clear and target experts each store statistics and a signature.
        tensors = *copy_running_stats(self.base).values(), *signature.values()
        budget -= 3 * (sum(map(Tensor.numel, tensors)) + _METADATA_ELEMENT_COUNT)
        weights = get_trainable_parameters(self.student)
        deltas = {name: scale * (weights[name] - base[name]) for name in weights}
        return compress_deltas(deltas, budget)

    def state_dict(self) -> dict[str, Any]:
        return {"base": self.base.state_dict(), "memory": self.memory}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.base.load_state_dict(state["base"])
        device = self.student.mean.device
        self.memory = tree_map_only(Tensor, lambda tensor: tensor.to(device), state["memory"])


def _simulate_domain_shifts(source: DomainSample) -> Arrays:
    """Return the signature of simulated other cameras, and the `descriptor_shifts` of weather."""
    tensors = fit_signature(simulate_cameras(source.iterate_images()))
    images = source.iterate_images(_SHIFT_IMAGE_COUNT)
    tensors["descriptor_shifts"] = compute_descriptor_shifts(images)
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def _compute_crop_miou(network: Segmenter, batches: list[Crops]) -> float:
    """Score `network` on `batches` without its logit offsets, which are fitted to a target."""
    network, confusions = copy_for_inference(network), []
    for images, labels, *_ in batches:
        predictions = network(images).logits.max(1).indices
        truth = downsample_labels(labels, predictions.shape[1:])
        confusions.append(compute_confusion_matrix(truth, predictions, network.classes))
    confusion = torch.stack(confusions).sum(0).cpu().numpy()
    return compute_optional_mean(compute_class_iou(confusion)) or 0.0
