"""Batches that are split over the ranks. Outside `use_shards`, a shard is the whole batch.

Rank r of n holds the rows r, r + n, ..., so row i of the source and of the target share a rank.
The reductions are differentiable, and scaled for the gradient average that DDP computes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn import functional as F
from torch.nn.modules._functions import SyncBatchNorm
from torch.utils._pytree import tree_leaves, tree_map_only

from ..data.batches import to_device
from .process_group import is_data_parallel

_batch_norm, _is_sharded = F.batch_norm, False


@contextmanager
def use_shards(enabled: bool = True) -> Iterator[None]:
    """In a data-parallel run, treat batches as shards. All ranks must then make the same calls."""
    global _is_sharded
    previous = F.batch_norm, _is_sharded
    if is_data_parallel():
        _is_sharded = enabled
        # Converting the layers would miss a plug-in's networks, and break rank 0's own passes.
        F.batch_norm = _sync_batch_norm if enabled else _batch_norm
    try:
        yield
    finally:
        F.batch_norm, _is_sharded = previous


def get_shard_rows() -> slice:
    if not _is_sharded:
        return slice(None)
    return slice(distributed.get_rank(), None, distributed.get_world_size())


def select_shard[T](batch: T) -> T:
    """Return this rank's rows of each tensor and array in `batch`."""
    if not _is_sharded:
        return batch
    batch = tree_map_only(np.ndarray, lambda array: array[get_shard_rows()].copy(), batch)
    return tree_map_only(Tensor, lambda tensor: tensor[get_shard_rows()].clone(), batch)


def count_batch_rows(shard_row_count: int) -> int:
    return len(_get_row_masks([shard_row_count])[0]) if _is_sharded else shard_row_count


def gather_batch[T](shard: T) -> T:
    """Return all ranks' rows of each tensor and array in `shard`, and the mean of each scalar."""
    if not _is_sharded:
        return shard
    leaves = [x for x in tree_leaves(shard) if isinstance(x, Tensor | np.ndarray) and x.ndim]
    masks = iter(_get_row_masks(list(map(len, leaves))))

    def gather_leaf(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return _gather_rows(torch.tensor(leaf), next(masks)).numpy()
        return _gather_rows(leaf, next(masks)) if leaf.ndim else average_over_ranks(leaf, 1)

    return tree_map_only((Tensor, np.ndarray), gather_leaf, shard)


def sum_over_ranks(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Sum each of `tensors`, which have one shape, over the ranks."""
    return _all_reduce(torch.stack(tensors)).unbind() if _is_sharded else tensors


def average_over_ranks(mean: Tensor, row_count: int) -> Tensor:
    """Convert the `mean` over a shard of `row_count` rows to the mean over the batch."""
    if not _is_sharded:
        return mean
    return torch.div(*sum_over_ranks(mean * row_count, torch.full_like(mean, row_count)))


def _all_reduce(tensor: Tensor) -> Tensor:
    # Imported lazily, because it would add to the start-up time of every command.
    from torch.distributed._functional_collectives import all_reduce, wait_tensor

    return wait_tensor(all_reduce(tensor, "sum", distributed.group.WORLD))  # type: ignore[arg-type]


@torch._disable_dynamo
def _get_row_masks(row_counts: list[int]) -> list[np.ndarray]:
    """Return a mask of this rank's rows in the batch of each shard with `row_counts` rows."""
    counts = torch.zeros(len(row_counts), distributed.get_world_size(), dtype=torch.long)
    counts[:, distributed.get_rank()] = torch.tensor(row_counts)
    distributed.all_reduce(counts)
    row_ranks = (np.nonzero(np.arange(row.max())[:, None] < row)[1] for row in counts.numpy())
    return [ranks == distributed.get_rank() for ranks in row_ranks]


def _gather_rows(shard: Tensor, mask: np.ndarray) -> Tensor:
    """Sum zero-padded shards, in channels-last layout. An all-gather would need equal shards."""
    channel_axis, indices = int(shard.ndim == 4) or -1, to_device(mask.nonzero()[0], shard.device)
    rows = shard.movedim(channel_axis, -1)
    batch = rows.new_zeros(len(mask), *rows.shape[1:]).index_copy_(0, indices, rows)
    return _all_reduce(batch).movedim(-1, channel_axis)


@wraps(_batch_norm)
@partial  # `torch.compile` would treat a plain function in `F` as one operator, and not trace it.
def _sync_batch_norm(
    inputs: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Apply `F.batch_norm` with the statistics of the whole batch."""
    stats, affine = (running_mean, running_var), (weight, bias)
    if not training:
        return _batch_norm(inputs, *stats, *affine, False, momentum, eps)
    if inputs.is_cuda:
        group = distributed.group.WORLD, distributed.get_world_size()
        return SyncBatchNorm.apply(inputs, *affine, *stats, eps, momentum, *group)
    # `SyncBatchNorm` has no CPU kernels.
    (mask,) = _get_row_masks([len(inputs)])
    return _batch_norm(_gather_rows(inputs, mask), *stats, *affine, True, momentum, eps)[mask]
