"""Masked image consistency (MIC; Hoyer et al., 2023): predict all labels from a masked image."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...data.batches import is_token_batch, to_device
from ...distributed.shards import count_batch_rows, gather_batch, select_shard
from ...step import Step
from ..recipes import SelfTrainingSettings
from .photometric import augment_images
from .views import View


def build_masked_view(
    target: View, step: Step, settings: SelfTrainingSettings, fill: Tensor
) -> View:
    images, labels, weights, _ = target
    assert weights is not None
    rng, grid_size = step.draws("mask"), settings.mask_grid
    shape = count_batch_rows(len(images)), 1, grid_size, grid_size
    patch_mask = select_shard(rng.random(shape)) < settings.mask_ratio
    if settings.masked == "target":
        images = augment_images(images, settings.jitter, rng)
    elif source := step.batch.get("source"):
        source, images, labels, weights = gather_batch((source, images, labels, weights))
        source_count = len(images) // 2
        target_count = len(images) - source_count
        images = torch.cat([source.images[:source_count], images[:target_count]])
        labels = torch.cat([source.labels[:source_count], labels[:target_count]])
        weights = torch.cat([torch.ones_like(weights[:source_count]), weights[:target_count]])
        images, labels, weights = select_shard((images, labels, weights))
    images = mask_patches(
        images, patch_mask, fill.new_zeros(()) if is_token_batch(images) else fill
    )
    return View(images, labels, weights, updates_running_stats=False)


def mask_patches(images: Tensor, patch_mask: np.ndarray, fill: Tensor) -> Tensor:
    """Set the patches where `patch_mask` (B, 1, rows, columns) is true to the colour `fill`."""
    patches = to_device(patch_mask.astype(np.float32), images.device)
    return torch.where(F.interpolate(patches, images.shape[2:]).bool(), fill, images)
