"""The interpolation weight between the student's and a domain's BatchNorm statistics."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ...inference.predictor import compute_image_logits
from ...models import Segmenter
from ...models.copies import copy_with_overrides
from ...models.norms import get_batch_norms

# Below 1 even for a uniform domain, because the network was trained with the student's statistics.
_MAX_WEIGHT = 0.6


def estimate_statistics_weight(network: Segmenter, images: Iterable[Tensor]) -> float:
    """Compute 0.6·(s / (s + v))² from the result of `measure_feature_shift`."""
    return _MAX_WEIGHT * measure_feature_shift(network, images)[1] ** 2


@torch.no_grad()
def measure_feature_shift(network: Segmenter, images: Iterable[Tensor]) -> tuple[float, float]:
    """Return s and s / (s + v), each averaged over the BatchNorm layers.

    s is the squared shift of the feature mean that is common to all `images`, and v the variance
    of that shift between images. One set of statistics corrects s, but not v.
    """
    network, shifts = copy_with_overrides(network, {}), defaultdict(list)

    def record_shift(norm: Any, inputs: tuple[Tensor]) -> None:
        mean = inputs[0].transpose(0, 1).flatten(1).mean(1, dtype=torch.float32)
        shifts[norm].append((mean - norm.running_mean) / (norm.running_var + norm.eps).sqrt())

    norms = [norm for norm in get_batch_norms(network) if norm.running_mean is not None]
    for norm in norms:
        norm.register_forward_pre_hook(record_shift)
    for image in images if norms else ():
        compute_image_logits(network, image)
    if not (layers := list(map(torch.stack, shifts.values()))):
        return 0.0, 0.0
    common = torch.stack([layer.mean(0).square().mean() for layer in layers])
    total = torch.stack([layer.square().mean() for layer in layers])
    return float(common.mean()), float((common / total.clamp_min(1e-12)).mean())
