"""AdvEnt's discriminators, which classify the domain from self-information maps."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...distributed.shards import average_over_ranks, gather_batch
from ...models import Output, Segmenter, upsample_logits

Maps = Sequence[Tensor]
_FIRST_DOMAIN, _SECOND_DOMAIN = 0.0, 1.0
"""The discriminator's target values. The source, if present, is the first domain."""
_CHANNELS = 64, 128, 256, 512, 1
# AdvEnt weights the auxiliary head by 0.0002 and the main head by 0.001.
_AUXILIARY_WEIGHT = 0.2


def compute_self_information(output: Output, images: Tensor) -> list[Tensor]:
    """Compute −p·log₂(p) / log₂(C) per class at the size of `images`: one map per head."""
    auxiliary_logits = [head.logits for head in output.weighted_logits[1:] if head.is_full_image]
    size, head_logits = images.shape[-2:], [output.logits, *auxiliary_logits]
    probabilities = (upsample_logits(logits, size).softmax(1) for logits in head_logits)
    return [-p * (p + 1e-30).log() / math.log(p.shape[1]) for p in probabilities]


def select_rows(maps: Maps, indices: Sequence[int]) -> list[Tensor]:
    """Select the whole batch's rows `indices` of each map. Slicing avoids a GPU synchronisation."""
    return [torch.cat([level[i : i + 1] for i in indices]) for level in gather_batch(maps)]


class Adversary(nn.Module):
    """One discriminator for each head of the `student`."""

    def __init__(self, student: Segmenter) -> None:
        super().__init__()
        self.autocast = student.autocast
        head_count = 1 + hasattr(student, "auxiliary")
        self.discriminators = nn.ModuleList(
            _build_discriminator(student.classes) for _ in range(head_count)
        )
        self.to(student.mean.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def compute_adversarial_loss(self, maps: Maps) -> Tensor:
        """Compute the segmenter's loss for `maps` not being classified as the first domain."""
        self.requires_grad_(False)
        try:
            main, *auxiliary = self._compute_head_losses(maps, _FIRST_DOMAIN)
        finally:
            self.requires_grad_(True)
        return main + _AUXILIARY_WEIGHT * sum(auxiliary)

    def compute_discriminator_loss(self, first: Maps, second: Maps) -> Tensor:
        """Compute the discriminators' loss ½·BCE(first, 0) + ½·BCE(second, 1)."""
        losses = self._compute_head_losses([level.detach() for level in first], _FIRST_DOMAIN)
        losses += self._compute_head_losses([level.detach() for level in second], _SECOND_DOMAIN)
        return torch.stack(losses).sum() / 2

    def _compute_head_losses(self, maps: Maps, label: float) -> list[Tensor]:
        with self.autocast():
            pairs = zip(self.discriminators, maps, strict=True)
            head_logits = [discriminator(level).float() for discriminator, level in pairs]
        losses = (
            F.binary_cross_entropy_with_logits(x, torch.full_like(x, label)) for x in head_logits
        )
        return [average_over_ranks(loss, len(maps[0])) for loss in losses]


DomainPair = tuple[Adversary, Maps, Maps]
"""An adversary, and the self-information maps of its first and second domain."""


def sum_adversarial_losses(pairs: Sequence[DomainPair]) -> Tensor:
    losses = [adversary.compute_adversarial_loss(second) for adversary, _, second in pairs]
    return torch.stack(losses).sum()


def sum_discriminator_losses(pairs: Sequence[DomainPair]) -> Tensor:
    losses = [adversary.compute_discriminator_loss(*maps) for adversary, *maps in pairs]
    return torch.stack(losses).sum()


def _build_discriminator(class_count: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for in_channels, out_channels in pairwise((class_count, *_CHANNELS)):
        layers += [nn.Conv2d(in_channels, out_channels, 4, 2, 1), nn.LeakyReLU(0.2, inplace=True)]
    return nn.Sequential(*layers[:-1])
