"""VBLC (Li et al., 2023): the visibility boost for hazy and dark images."""

import torch
from torch import Tensor
from torch.nn import functional as F

_NIGHT_BRIGHTNESS = 0.3
_DARK_CHANNEL_WINDOW = 15
_AIRLIGHT_PIXEL_FRACTION = 0.001
_MIN_TRANSMISSION = 0.1


def boost_visibility(images: Tensor) -> Tensor:
    """Dehaze each image. Dark images are inverted first, since inverted night resembles fog."""
    is_night = images.mean((1, 2, 3), keepdim=True) < _NIGHT_BRIGHTNESS
    dehazed = remove_haze(torch.where(is_night, 1 - images, images))
    return torch.where(is_night, 1 - dehazed, dehazed)


def remove_haze(images: Tensor) -> Tensor:
    """Compute J = (I − A) / t + A, with t = 1 − ω·dark(I / A) and ω = exp(−4·saturation)."""
    max_channel = images.amax(1, keepdim=True)
    saturation = (max_channel - images.amin(1, keepdim=True)) / max_channel.clamp_min(1e-6)
    strength = (-4 * saturation.mean((2, 3), keepdim=True)).exp()
    haze = _compute_dark_channel(images).flatten(2)
    pixel_count = max(1, int(_AIRLIGHT_PIXEL_FRACTION * haze.shape[2]))
    indices = haze.topk(pixel_count).indices.expand(-1, 3, -1)
    airlight = images.flatten(2).gather(2, indices).mean(2).clamp_min(1e-3)[..., None, None]
    transmission = 1 - strength * _compute_dark_channel(images / airlight)
    return ((images - airlight) / transmission.clamp_min(_MIN_TRANSMISSION) + airlight).clamp(0, 1)


def _compute_dark_channel(images: Tensor) -> Tensor:
    negated_min, size = -images.amin(1, keepdim=True), _DARK_CHANNEL_WINDOW
    row_max = F.max_pool2d(negated_min, (1, size), 1, (0, size // 2))
    return -F.max_pool2d(row_max, (size, 1), 1, (size // 2, 0))
