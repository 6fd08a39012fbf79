"""Distillation losses on predictions and on features."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ...distributed.shards import average_over_ranks
from ...models import Output

_GRID_SIZES = 1, 2, 4


def compute_kl_divergence(teacher: Output, student: Output) -> Tensor:
    """Compute KL(teacher ‖ student), averaged over pixels and classes, on each common head."""
    terms = []
    for teacher_head, head in zip(teacher.loss_inputs, student.loss_inputs, strict=False):
        log_q, log_p = head.logits.log_softmax(1), teacher_head.logits.detach().log_softmax(1)
        terms.append(head.weight * F.kl_div(log_q, log_p, reduction="none", log_target=True).mean())
    return average_over_ranks(torch.stack(terms).sum(), len(student.logits))


def compute_pooled_distance(previous: Sequence[Tensor], current: Sequence[Tensor]) -> Tensor:
    """Compute the L2 distance of two encoders' strip means, averaged over the feature levels."""
    distances = [
        (compute_strip_means(previous_map) - compute_strip_means(current_map)).norm(dim=1).mean()
        for previous_map, current_map in zip(previous, current, strict=True)
    ]
    return average_over_ranks(torch.stack(distances).mean(), len(current[0]))


def compute_strip_means(level: Tensor) -> Tensor:
    """Compute (B, N) row and column means of `level` squared, on 1×1, 2×2 and 4×4 grids."""
    energy, (height, width) = level.float().square(), level.shape[2:]
    shapes = [shape for grid in _GRID_SIZES for shape in ((height, grid), (grid, width))]
    return torch.cat([F.adaptive_avg_pool2d(energy, shape).flatten(1) for shape in shapes], 1)
