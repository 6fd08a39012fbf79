"""Per-class policy inputs whose dimension is independent of the backbone and the class count."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ...envs import Column

_NEIGHBOUR_COUNT = 8
POLICY_COLUMN_COUNT = Column.RUN_PROGRESS + 1
SUMMARY_DIM = 2 * POLICY_COLUMN_COUNT
CLASS_FEATURE_DIM = SUMMARY_DIM + 3 * _NEIGHBOUR_COUNT


def compute_class_features(observations: Tensor, custom_column_count: int = 0) -> Tensor:
    """Return (..., C, CLASS_FEATURE_DIM): summary columns, their z-scores and top similarities.

    Prototype coordinates do not transfer between runs, but the cosines between prototypes do.
    """
    class_count, first_prototype_column = observations.shape[-2], len(Column) + custom_column_count
    summary, confusion = observations[..., :POLICY_COLUMN_COUNT], observations[..., -class_count:]
    source, target = observations[..., first_prototype_column:-class_count].chunk(2, -1)
    z_scores = (summary - summary.mean(-2, keepdim=True)) / (summary.std(-2, keepdim=True) + 0.01)
    similarities = torch.stack([confusion, target @ target.mT, target @ source.mT], -2)
    off_diagonal = similarities.masked_fill(torch.eye(class_count, dtype=torch.bool)[:, None], 0)
    nearest = F.pad(off_diagonal, (0, _NEIGHBOUR_COUNT)).topk(_NEIGHBOUR_COUNT).values
    return torch.cat([summary, z_scores, nearest.flatten(-2)], -1)
