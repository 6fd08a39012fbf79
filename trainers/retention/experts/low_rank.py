"""Low-rank compression of weight deltas."""

from bisect import bisect_right

import torch
from torch import Tensor

WeightDelta = dict[str, Tensor]
"""One tensor's delta: either `whole`, or the factors `left` and `right`."""


def compress_deltas(deltas: dict[str, Tensor], budget: int) -> dict[str, WeightDelta]:
    """Truncate all `deltas` to the highest common rank that fits in `budget` elements."""

    def count_elements(rank: int) -> int:
        return sum(
            min(delta.numel(), _count_factor_elements(delta, rank)) for delta in deltas.values()
        )

    max_rank = max(map(len, deltas.values()), default=0)
    rank = max(1, bisect_right(range(max_rank + 1), budget, key=count_elements) - 1)
    return {name: _truncate_delta(delta, rank) for name, delta in deltas.items()}


def expand_delta(delta: WeightDelta, template: Tensor, scale: Tensor | float = 1.0) -> Tensor:
    """Return `scale` times `delta` as a dense tensor with the shape of `template`."""
    if "whole" in delta:
        return scale * delta["whole"]
    return (scale * delta["left"] @ delta["right"]).view(template.shape)


def _count_factor_elements(delta: Tensor, rank: int) -> int:
    return rank * (len(delta) + delta[0].numel()) if delta.ndim > 1 else delta.numel()


def _truncate_delta(delta: Tensor, rank: int) -> WeightDelta:
    if _count_factor_elements(delta, rank) >= delta.numel():
        return {"whole": delta}
    matrix = delta.flatten(1)
    if len(matrix) <= matrix.shape[1]:
        left = _compute_singular_vectors(matrix, rank)
        return {"left": left, "right": left.T @ matrix}
    right = _compute_singular_vectors(matrix.T, rank)
    return {"left": matrix @ right, "right": right.T.contiguous()}


def _compute_singular_vectors(matrix: Tensor, rank: int) -> Tensor:
    """Compute the top `rank` left singular vectors from the Gram matrix, faster than an SVD."""
    return torch.linalg.eigh((matrix @ matrix.T).double())[1][:, -rank:].float().contiguous()
