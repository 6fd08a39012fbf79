"""Batched colour jitter and blur, with independent parameters per image."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...data.batches import is_token_batch, to_device
from ...distributed.shards import count_batch_rows, select_shard

_JITTER_PROBABILITY, _BLUR_PROBABILITY = 0.8, 0.5
_BLUR_SIGMA = (0.15, 1.15)
_BLUR_RADIUS = 4
_RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


def augment_images(images: Tensor, strength: float, rng: np.random.Generator) -> Tensor:
    """Apply the random colour jitter and Gaussian blur of DACS to `images`.

    Tokens have no colours, so each of their channels is scaled by a random gain instead.
    """
    row_count = count_batch_rows(len(images))
    if is_token_batch(images):
        gains = rng.uniform(1 - strength, 1 + strength, (row_count, images.shape[1], 1, 1))
        return images * to_device(select_shard(gains), images.device)
    if rng.random() < _JITTER_PROBABILITY:
        parameters = rng.uniform(-strength, strength, (4, row_count))
        images = apply_color_jitter(images, *map(select_shard, parameters))
    if rng.random() < _BLUR_PROBABILITY:
        images = apply_gaussian_blur(images, select_shard(rng.uniform(*_BLUR_SIGMA, row_count)))
    return images


def apply_color_jitter(
    images: Tensor,
    brightness: np.ndarray,
    contrast: np.ndarray,
    saturation: np.ndarray,
    hue: np.ndarray,
) -> Tensor:
    """Add `brightness`, scale by 1 + `contrast`, chroma by 1 + `saturation`; rotate by `hue`."""
    cosine, sine = (1 + saturation) * (np.cos(2 * np.pi * hue), np.sin(2 * np.pi * hue))
    yiq_matrix = np.tile(np.eye(3), (len(images), 1, 1))
    yiq_matrix[:, 1:, 1:] = np.array([[cosine, -sine], [sine, cosine]]).transpose(2, 0, 1)
    gain = (1 + contrast)[:, None, None]
    rgb_matrix = gain * np.linalg.inv(_RGB_TO_YIQ) @ yiq_matrix @ _RGB_TO_YIQ
    pixels = images.flatten(2).mT + to_device(brightness, images.device)[:, None, None]
    transformed = pixels.clamp(0, 1) @ to_device(rgb_matrix, images.device).mT
    return transformed.clamp(0, 1).mT.reshape_as(images)


def apply_gaussian_blur(images: Tensor, sigma: np.ndarray) -> Tensor:
    """Blur each image with a Gaussian of standard deviation `sigma` (B,), in pixels."""
    taps = np.exp(-0.5 * (np.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1) / sigma[:, None]) ** 2)
    kernels = to_device((taps / taps.sum(1, keepdims=True)).repeat(3, 0), images.device)
    channels = F.pad(images.flatten(0, 1)[None], [_BLUR_RADIUS] * 4, mode="reflect")
    for kernel in (kernels[:, None, None, :], kernels[:, None, :, None]):
        channels = torch.conv2d(channels, kernel, groups=len(kernel))
    return channels.reshape_as(images)
