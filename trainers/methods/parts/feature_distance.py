"""DAFormer's feature distance: thing-class features stay close to the pretrained encoder's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...distributed.shards import sum_over_ranks
from ...models import Segmenter
from ...models.copies import copy_for_inference, frozen_copy
from ...models.segmenter import Encoding
from ..base import Context
from ..recipes import SelfTrainingSettings
from .class_groups import THING_CLASSES, build_class_mask
from .views import View

_MIN_THING_FRACTION = 0.75


class FeatureDistance:
    def __init__(self, settings: SelfTrainingSettings, context: Context) -> None:
        self.context = context
        self.is_thing = build_class_mask(
            settings.thing_classes, THING_CLASSES, context.class_names, context.student.mean.device
        )
        self._anchor: Segmenter | None = None

    def compute_loss(self, view: View, encoding: Encoding) -> Tensor:
        """Compare the last feature map of the student's `encoding` of `view` with the anchor's."""
        with torch.no_grad():
            pretrained = self.get_anchor().compute_feature_maps(view.images)[-1]
        mask = compute_thing_mask(view.labels, self.is_thing, pretrained.shape[2:])
        return compute_feature_distance(encoding.feature_maps[-1], pretrained, mask)

    def get_anchor(self) -> Segmenter:
        """Return the pretrained network, built lazily so that resuming needs no model hub."""
        if self._anchor is None:
            student = self.context.student
            network = self.context.build_pretrained_network() if student.is_pretrained else student
            self._anchor = copy_for_inference(frozen_copy(network))
        return self._anchor

    def state_dict(self) -> dict[str, Tensor] | None:
        return self._anchor.encoder.state_dict() if self._anchor else None

    def load_state_dict(self, state: dict[str, Tensor] | None) -> None:
        if state:
            self._anchor = copy_for_inference(frozen_copy(self.context.student))
            self._anchor.encoder.load_state_dict(state)


def compute_thing_mask(labels: Tensor, is_thing: Tensor, grid: Sequence[int]) -> Tensor:
    """Return a mask (B, h, w) of the `grid` positions that one thing class covers to 75% or more.

    `is_thing` (256,) is true at the ids of the thing classes.
    """
    rows, columns = (
        torch.arange(size, device=labels.device) * grid_size // size
        for size, grid_size in zip(labels.shape[1:], grid, strict=True)
    )
    bins = ((rows[:, None] * grid[1] + columns) * len(is_thing) + labels).flatten(1)
    counts = bins.new_zeros(len(labels), grid[0] * grid[1] * len(is_thing))
    counts = counts.scatter_add_(1, bins, torch.ones_like(bins)).view(len(labels), *grid, -1)
    return (counts * is_thing).amax(3) >= _MIN_THING_FRACTION * counts.sum(3).clamp_min(1)


def compute_feature_distance(features: Tensor, pretrained: Tensor, mask: Tensor) -> Tensor:
    """Compute the mean L2 distance of two maps (B, D, h, w) over `mask`; 0 for an empty mask."""
    distances = (features.float() - pretrained.float()).norm(dim=1)
    distance_sum, position_count = sum_over_ranks((distances * mask).sum(), mask.sum())
    return distance_sum / position_count.clamp_min(1)
