"""Mean amplitude spectra ("weather vectors"), and their replay by equation 6 of Yang et al."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor


def compute_mean_amplitude(batches: Iterable[Tensor]) -> Tensor:
    """Return the mean amplitude spectrum (3, H, W/2 + 1) of equal-sized batches (B, 3, H, W)."""
    return torch.stack([torch.fft.rfft2(images).abs().mean(0) for images in batches]).mean(0)


def compose(images: Tensor, amplitude: Tensor, volume: Tensor, region: Tensor) -> Tensor:
    """Compute equation 6: iFT(P, σ·A) inside `region` (B, 1, H, W), and `images` outside.

    P is the phase of `images`, A the stored `amplitude`, and σ each image's `volume` (B,).
    """
    phase = torch.fft.rfft2(images).sgn()
    replayed = torch.fft.irfft2(phase * (volume.view(-1, 1, 1, 1) * amplitude), images.shape[2:])
    return torch.where(region, replayed.clamp(0, 1), images)


def sample_regions(
    count: int, size: tuple[int, int], area_range: tuple[float, float], rng: np.random.Generator
) -> np.ndarray:
    """Sample masks (count, 1, H, W) of one rectangle, with an area fraction in `area_range`."""
    regions = np.zeros((count, 1, *size), bool)
    for region in regions:
        area = rng.uniform(*area_range)
        height_fraction = math.exp(rng.uniform(math.log(area), 0))
        height, width = round(size[0] * height_fraction), round(size[1] * area / height_fraction)
        top, left = rng.integers(size[0] - height + 1), rng.integers(size[1] - width + 1)
        region[:, top : top + height, left : left + width] = True
    return regions
