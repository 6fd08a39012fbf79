"""Views, the labelled batches that the student trains on in one step, and their forward pass."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data.batches import to_device
from ...models import Output, Segmenter
from ...models.norms import freeze_running_stats, get_batch_norms
from ...models.segmenter import Encoding
from ...step import ClassWeighting


class View(NamedTuple):
    images: Tensor
    labels: Tensor
    weights: Tensor | None = None
    """(B, H, W): each pixel's weight in the loss."""
    updates_running_stats: bool = True
    """Whether BatchNorm may track these images; false if they differ from test images."""


def compute_pixel_weights(view: View, weighting: ClassWeighting) -> Tensor | None:
    """Multiply `view.weights` by the `weighting.loss_weights` entry of each pixel's class."""
    if weighting.loss_weights is None:
        return view.weights
    factors = get_pixel_factors(view.labels, weighting.loss_weights)
    return factors if view.weights is None else view.weights * factors


def get_pixel_factors(labels: Tensor, class_factors: np.ndarray) -> Tensor:
    """Return the entry of `class_factors` (C,) for each pixel. `IGNORE` gets the last entry."""
    factors = to_device(class_factors.astype(float), labels.device)
    return factors[labels.clamp_max(len(factors) - 1)]


ViewOutputs = dict[str, tuple[Encoding, Output]]


def forward_views(
    student: Segmenter, views: dict[str, View], batch_views: bool
) -> Iterator[ViewOutputs]:
    """Yield the student's outputs: one graph per view, or with `batch_views` one for all views.

    BatchNorm statistics are never shared between views.
    """
    if not (batch_views and _can_batch_views(student)):
        for name, view in views.items():
            yield {name: _forward_view(student, view)}
        return
    images = torch.cat([view.images for view in views.values()])
    batch_sizes = [len(view.images) for view in views.values()]
    maps_per_view = zip(
        *(level.split(batch_sizes) for level in student.compute_feature_maps(images)), strict=True
    )
    yield {
        name: _forward_view(student, view, Encoding(list(feature_maps)))
        for (name, view), feature_maps in zip(views.items(), maps_per_view, strict=True)
    }


def _forward_view(
    student: Segmenter, view: View, encoding: Encoding | None = None
) -> tuple[Encoding, Output]:
    with nullcontext() if view.updates_running_stats else freeze_running_stats(student):
        encoding = encoding or student.encode(view.images)
        return encoding, student.decode(encoding)


def _can_batch_views(student: Segmenter) -> bool:
    has_default_encode = type(student).encode is Segmenter.encode
    return has_default_encode and not any(
        norm.training for norm in get_batch_norms(student.encoder)
    )
