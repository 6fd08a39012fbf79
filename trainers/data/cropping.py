"""The position and the pixels of a random training crop."""

import numpy as np

from .classes import IGNORE

CropWindow = tuple[int, int, int]
"""The top, the left and the direction (-1 if mirrored, else 1) of a crop."""

_CROP_ATTEMPTS = 10
_MAX_CLASS_FRACTION = 0.75
# The public recipe requires 1500 pixels of the sampled class in a 512×512 crop.
_MIN_SAMPLED_CLASS_FRACTION = 1500 / 512**2


def sample_corner(
    shape: tuple[int, ...],
    label: np.ndarray | None,
    size: tuple[int, int],
    class_id: int | None,
    rng: np.random.Generator,
) -> tuple[int, int]:
    """Sample a corner in an image of `shape`. Prefer a crop of mixed classes, with `class_id`."""
    for _ in range(_CROP_ATTEMPTS):
        corner = _sample_balanced_corner(shape, label, size, rng)
        if class_id is None or label is None:
            break
        pixel_count = np.count_nonzero(crop_array(label, corner, size, IGNORE) == class_id)
        if pixel_count > _MIN_SAMPLED_CLASS_FRACTION * size[0] * size[1]:
            break
    return corner


def crop_array(
    array: np.ndarray, corner: tuple[int, int], size: tuple[int, int], fill: int
) -> np.ndarray:
    """Return the window of `size` at `corner`, padded with `fill` beyond the array's edges."""
    crop = array[corner[0] : corner[0] + size[0], corner[1] : corner[1] + size[1]]
    if crop.shape[:2] == tuple(size):
        return crop
    padded = np.full((*size, *crop.shape[2:]), fill, crop.dtype)
    padded[: crop.shape[0], : crop.shape[1]] = crop
    return padded


def _sample_balanced_corner(
    shape: tuple[int, ...],
    label: np.ndarray | None,
    size: tuple[int, int],
    rng: np.random.Generator,
) -> tuple[int, int]:
    max_offsets = np.subtract(shape[:2], size).clip(0)
    for _ in range(_CROP_ATTEMPTS):
        top, left = (int(rng.integers(max_offset + 1)) for max_offset in max_offsets)
        if label is None or _is_class_balanced(crop_array(label, (top, left), size, IGNORE)):
            break
    return top, left


def _is_class_balanced(label: np.ndarray) -> bool:
    pixel_counts = np.bincount(label[::2, ::2].ravel(), minlength=IGNORE + 1)[:IGNORE]
    return bool(pixel_counts.max() < _MAX_CLASS_FRACTION * pixel_counts.sum())
