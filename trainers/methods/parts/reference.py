"""Refign (Brüggemann et al., 2023): pseudo-labels refined with a clear image of the same scene."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...step import Step
from ..recipes import SelfTrainingSettings
from .alignment import RaftAligner, align_identity
from .class_groups import STATIC_CLASSES, build_class_mask


class ReferenceRefiner:
    def __init__(
        self, settings: SelfTrainingSettings, class_names: Sequence[str], device: torch.device
    ) -> None:
        self.reference_probability = settings.reference_share
        static_mask = build_class_mask(settings.static_classes, STATIC_CLASSES, class_names, device)
        self.is_static = static_mask[: len(class_names)]
        use_raft = settings.aligner == "raft"
        self.aligner = RaftAligner(settings.aligner_weights, device) if use_raft else align_identity

    def sample_reference_step(self, step: Step) -> Step:
        """Return `step`, or with probability `reference_share` a copy with reference crops."""
        target = step.batch["target"]
        assert target.references is not None
        if step.draws("reference").random() >= self.reference_probability:
            return step
        references = target._replace(images=target.references, references=None)
        return replace(step, batch=step.batch | {"target": references})

    def refine_predictions(
        self, images: Tensor, references: Tensor, probabilities: Tensor
    ) -> Tensor:
        """Refine the first half of `probabilities` (2B, C, H, W) with the aligned second half."""
        target, reference = probabilities.chunk(2)
        alignment = self.aligner(images, references, reference)
        return refine_probabilities(target, *alignment, self.is_static)


def refine_probabilities(
    target: Tensor, reference: Tensor, certainty: Tensor, in_bounds: Tensor, is_static: Tensor
) -> Tensor:
    """Compute Q = (1 − ε)·Q_target + ε·Q_reference, with ε = s·max(P, M) where `in_bounds`.

    s is the image's mean normalised entropy to the power 1/4, and P the alignment's `certainty`.
    M is 1 for the static classes at pixels where both predictions are static.
    """
    entropy = torch.special.entr(target).sum(1, keepdim=True) / math.log(len(is_static))
    trust = entropy.mean((2, 3), keepdim=True) ** 0.25
    both_static = is_static[target.max(1).indices] & is_static[reference.max(1).indices]
    static_mask = both_static[:, None] & is_static[:, None, None]
    return target.lerp(reference, trust * certainty.maximum(static_mask.float()) * in_bounds)
