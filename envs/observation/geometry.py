"""Cosine similarities between the class prototypes of the source and the target."""

import torch
from torch import Tensor
from torch.nn import functional as F


def compute_directions(prototypes: Tensor, observed_mask: Tensor, centre: Tensor) -> Tensor:
    """Return unit vectors (C, D) from `centre` to `prototypes`; zero for unobserved classes.

    Features after a ReLU are non-negative, so uncentred cosines would all be close to 1.
    """
    return F.normalize(prototypes - centre, dim=1) * observed_mask[:, None]


def compute_alignment(source: Tensor, target: Tensor) -> Tensor:
    """Return (1 + cos(s_c, t_c)) / 2 for each class's source and target direction."""
    return (1 + (source * target).sum(1)) / 2 * target.any(1)


def compute_separation(target: Tensor) -> Tensor:
    """Return 1 − max(0, max_{k≠c} cos(t_c, t_k)): the cosine distance to the nearest class."""
    cosines = (target @ target.T).masked_fill(torch.eye(len(target), dtype=torch.bool), 0)
    return (1 - cosines.amax(1)) * target.any(1)
