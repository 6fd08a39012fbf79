"""Batched inference. Images with the same routing weights and size share a forward pass."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.batches import to_image_tensor
from ..models import Segmenter
from .predictor import Predictor, RoutingWeights, compute_image_logits

# Two 1920×1080 frames, or eight of 960×540, need less memory than a training step.
_MAX_BATCH_PIXELS = 2 * 1920 * 1080
_MAX_CHUNK_BYTES, _MAX_CHUNK_LENGTH = 3 * 2 * _MAX_BATCH_PIXELS, 64


class Prediction(NamedTuple):
    logits: Tensor
    """(1, C, h, w), on the predictor's device."""
    routing_weights: RoutingWeights


def predict_items[Item](
    predictor: Predictor, items: Iterable[Item], get_image: Callable[[Item], np.ndarray]
) -> Iterator[tuple[Item, Prediction]]:
    """Yield each of `items` in order, with the prediction for its image (H, W, 3)."""

    def predict_group(weights: RoutingWeights, group: list[Item]) -> list[tuple[Item, Prediction]]:
        network = predictor.get_inference_network(weights)
        logits = compute_batched_logits(network, list(map(get_image, group)))
        return [(item, Prediction(logits[index], weights)) for index, item in enumerate(group)]

    return map_by_expert(predictor, items, get_image, predict_group)


def map_by_expert[Item, Result](
    predictor: Predictor,
    items: Iterable[Item],
    get_image: Callable[[Item], np.ndarray],
    process_group: Callable[[RoutingWeights, list[Item]], Iterable[Result]],
    forced: RoutingWeights | None = None,
    count_bytes: Callable[[Item], int] | None = None,
) -> Iterator[Result]:
    """Apply `process_group` to `items` with equal routing weights, and yield results in order.

    Only one bounded chunk of `items` is in memory at a time. `forced` weights replace routing.
    """
    for chunk in _split_into_chunks(items, count_bytes or (lambda item: get_image(item).nbytes)):
        images = list(map(get_image, chunk))
        routes = [forced] * len(chunk) if forced else _route_images(predictor, images)
        results: dict[int, Result] = {}
        for weights, indices in _group_indices(routes).items():
            group = [chunk[index] for index in indices]
            results.update(zip(indices, process_group(weights, group), strict=True))
        yield from (results.pop(index) for index in range(len(chunk)))


@torch.no_grad()
def compute_batched_logits(network: Segmenter, images: Sequence[np.ndarray]) -> list[Tensor]:
    """Return logits (1, C, h, w) for each of `images` (H, W, 3)."""
    device = network.mean.device
    logits: dict[int, Tensor] = {}
    for (height, width), indices in _group_indices(image.shape[:2] for image in images).items():
        # A CPU is fastest with one image, whose feature maps fit in its cache.
        batch_size = max(1, _MAX_BATCH_PIXELS // (height * width)) if device.type == "cuda" else 1
        for batch_indices in batched(indices, batch_size, strict=False):
            batch = to_image_tensor(np.stack([images[index] for index in batch_indices]), device)
            with _disable_cudnn_benchmark():
                batch_logits = compute_image_logits(network, batch)
            logits.update(zip(batch_indices, batch_logits.split(1), strict=True))
    return [logits[index] for index in range(len(images))]


def _split_into_chunks[Item](
    items: Iterable[Item], count_bytes: Callable[[Item], int]
) -> Iterator[list[Item]]:
    chunk, byte_count = [], 0
    for item in items:
        chunk.append(item)
        byte_count += count_bytes(item)
        if len(chunk) == _MAX_CHUNK_LENGTH or byte_count >= _MAX_CHUNK_BYTES:
            yield chunk
            chunk, byte_count = [], 0
    if chunk:
        yield chunk


@torch.no_grad()
def _route_images(predictor: Predictor, images: list[np.ndarray]) -> list[RoutingWeights]:
    """Compute the routing weights of all `images` with a single device synchronisation."""
    if len(predictor.expert_names) == 1:
        return [(1.0,)] * len(images)
    tensors = (to_image_tensor(image[None], predictor.device) for image in images)
    weights = torch.stack(list(map(predictor.compute_routing_weights, tensors)))
    return [tuple(row) for row in weights.tolist()]


def _group_indices[Key](keys: Iterable[Key]) -> dict[Key, list[int]]:
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return groups


@contextmanager
def _disable_cudnn_benchmark() -> Iterator[None]:
    """Disable cuDNN's per-shape algorithm search, which a few images do not amortise."""
    was_enabled, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_enabled
