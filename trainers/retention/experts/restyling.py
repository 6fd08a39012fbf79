"""Label-preserving style transfer from unlabelled target crops to labelled source crops."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...data.batches import to_device
from ...models import resize_maps

_COARSE_CYCLES = 4
_CONTRAST_JITTER = 0.7, 1.1
_GRID_SIZES = 1, 2, 4
_MAX_LOCAL_GAIN = 1.5


def restyle_images(
    source: Tensor, target: Tensor, ratio: Tensor, rng: np.random.Generator
) -> Tensor:
    """Attenuate `source` like the target domain, and add the excess fine detail of `target`.

    `ratio` (B, 3, H, W/2 + 1) is the target's mean amplitude spectrum over the source's.
    """
    size = source.shape[2:]
    jitter = to_device(rng.uniform(*_CONTRAST_JITTER, (len(source), 1, 1, 1)), source.device)
    gain, added_fraction = split_amplitude_ratio(ratio, jitter)
    texture = torch.fft.irfft2(added_fraction * torch.fft.rfft2(target), size)
    if rng.random() < 0.5:
        attenuated = match_local_moments(source, target, int(rng.choice(_GRID_SIZES)))
    else:
        attenuated = torch.fft.irfft2(gain * torch.fft.rfft2(source), size)
        attenuated = attenuated + (target - attenuated).mean((2, 3), keepdim=True)
    return (attenuated + texture).clamp(0, 1).contiguous(memory_format=torch.channels_last)


def split_amplitude_ratio(ratio: Tensor, jitter: Tensor) -> tuple[Tensor, Tensor]:
    """Split `ratio` into the source gain g and the added target fraction sqrt(1 − (g / ratio)²).

    Weather lowers contrast and blurs, but never sharpens. So wherever fine detail is stronger than
    the coarse contrast explains, the excess is streaks, flakes or sensor noise.
    """
    height, width = ratio.shape[2:]
    row_frequencies = torch.fft.fftfreq(height, 1 / height, device=ratio.device)[:, None]
    radius = torch.hypot(
        row_frequencies, torch.arange(width, device=ratio.device, dtype=row_frequencies.dtype)
    )
    coarse = (radius > 0) & (radius <= _COARSE_CYCLES)
    contrast = (ratio * coarse).sum((2, 3), keepdim=True) / coarse.sum()
    gain = torch.where(radius > _COARSE_CYCLES, ratio.minimum(contrast * jitter), ratio)
    return gain, (1 - (gain / ratio).square()).clamp_min(0).sqrt()


def match_local_moments(source: Tensor, target: Tensor, grid_size: int) -> Tensor:
    """Match the mean and contrast of `source` to `target` on an interpolated square grid."""
    (source_mean, source_std), (mean, std) = (
        _compute_local_moments(images, grid_size) for images in (source, target)
    )
    gain = (std / source_std).clamp_max(_MAX_LOCAL_GAIN)
    size = source.shape[2:]
    return (source - resize_maps(source_mean, size)) * resize_maps(gain, size) + resize_maps(
        mean, size
    )


def _compute_local_moments(images: Tensor, grid_size: int) -> tuple[Tensor, Tensor]:
    mean = F.adaptive_avg_pool2d(images, grid_size)
    variance = F.adaptive_avg_pool2d(images.square(), grid_size) - mean.square()
    return mean, variance.mean(1, keepdim=True).clamp_min(1e-6).sqrt()
