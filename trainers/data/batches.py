"""Random crops for one training step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .classes import IGNORE
from .frames import Frames

PREVIEW_SIZE = 4
"""The edge length of the RGB thumbnail that is stored in the last channels of each token."""


class Crops(NamedTuple):
    images: Tensor
    """(B, 3, H, W) RGB in [0, 1], channels last. With `cache_features`, tokens (B, D, h, w)."""
    labels: Tensor
    """(B, H, W) class ids. Padding is `IGNORE`; other pixels of an unlabelled frame are 0."""
    domains: np.ndarray = np.zeros(0, int)
    """(B,) index of each crop's domain among the stage's targets."""
    references: Tensor | None = None
    """(B, 3, H, W) crops of the clear-weather reference images, at the same positions."""
    windows: np.ndarray = np.zeros((0, 4), int)
    """(B, 4) frame index, top, left and direction (-1 if mirrored, else 1) of each crop."""

    @property
    def valid(self) -> Tensor:
        return self.labels != IGNORE


class HostCrops(NamedTuple):
    """`Crops` in host memory: uint8 arrays, with images of shape (B, H, W, 3)."""

    images: np.ndarray
    labels: np.ndarray
    domains: np.ndarray
    references: np.ndarray | None
    windows: np.ndarray

    def to(self, device: torch.device) -> Crops:
        return Crops(
            to_image_tensor(self.images, device),
            to_device(self.labels, device).long(),
            self.domains,
            None if self.references is None else to_image_tensor(self.references, device),
            self.windows,
        )


def sample_crops(
    domains: Sequence[Frames],
    crop_count: int,
    size: tuple[int, int],
    rng: np.random.Generator,
    device: torch.device,
    class_samples: Sequence[tuple[int, int]] = (),
) -> Crops:
    return sample_host_crops(domains, crop_count, size, rng, class_samples).to(device)


def sample_host_crops(
    domains: Sequence[Frames],
    crop_count: int,
    size: tuple[int, int],
    rng: np.random.Generator,
    class_samples: Sequence[tuple[int, int]] = (),
    rows: slice = slice(None),
) -> HostCrops:
    """Sample `crop_count` randomly mirrored crops from `domains` in round-robin order.

    `class_samples` gives each crop a frame index and a class id that the crop should contain.
    If it is empty, frames are sampled uniformly. Only the crops `rows` are read from the
    memory-mapped frames and returned. The function is thread-safe.
    """
    domain_indices = (rng.integers(len(domains)) + np.arange(crop_count)) % len(domains)
    crops, windows = [], []
    for crop_index, domain_index in enumerate(domain_indices):
        frames = domains[domain_index]
        frame_index, class_id = (
            class_samples[crop_index] if class_samples else (int(rng.integers(len(frames))), None)
        )
        crop, window = frames.sample_crop(frame_index, size, class_id, rng)
        crops.append(crop)
        windows.append((frame_index, *window))
    labels, images, *references = (np.stack(arrays) for arrays in zip(*crops[rows], strict=True))
    reference = references[0] if references else None
    return HostCrops(images, labels, domain_indices[rows], reference, np.array(windows[rows]))


def to_image_tensor(images: np.ndarray, device: torch.device) -> Tensor:
    """Convert (B, H, W, D) `images` to channels-last floats (B, D, H, W); uint8 to [0, 1]."""
    tensor = to_device(images, device).permute(0, 3, 1, 2)
    return tensor.float() if tensor.is_floating_point() else tensor / 255


def is_token_batch(images: Tensor) -> bool:
    return images.shape[1] != 3


def to_rgb_pixels(images: Tensor) -> np.ndarray:
    """Convert RGB `images`, or the thumbnails in a token batch, to uint8 (B, H, W, 3)."""
    if is_token_batch(images):
        images = F.pixel_shuffle(images[:, -3 * PREVIEW_SIZE**2 :], PREVIEW_SIZE).clamp(0, 1)
    return (255 * images).round().byte().permute(0, 2, 3, 1).cpu().numpy()


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy `values` to `device` without synchronising the device."""
    host = torch.tensor(values, dtype=torch.float32 if values.dtype == np.float64 else None)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host
