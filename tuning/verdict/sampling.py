"""Selection of distinct frames, so that a static camera counts as one sample."""

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from ...trainers.core.prefetch import prefetch_map
from ...trainers.data.frames import Frames, select_evenly_spaced

_CANDIDATES_PER_FRAME, _READER_THREADS = 4, 4
_THUMBNAIL_SIZE, _BLUR_SIGMA = (24, 24), 2
# 99% of the pairs of unrelated street scenes correlate below 0.42.
_DUPLICATE_CORRELATION = 0.55


def select_distinct_frames(frames: Frames, max_frames: int) -> list[int]:
    """Return the indices of at most `max_frames` frames, no two of which are near-duplicates."""
    candidates = select_evenly_spaced(frames, _CANDIDATES_PER_FRAME * max_frames).tolist()
    descriptors = prefetch_map(
        lambda index: _compute_descriptor(frames[index].image), candidates, _READER_THREADS
    )
    selected: dict[int, np.ndarray] = {}
    min_distance = np.sqrt(2 - 2 * _DUPLICATE_CORRELATION)
    for index, descriptor in zip(candidates, descriptors, strict=True):
        if all(np.linalg.norm(descriptor - other) > min_distance for other in selected.values()):
            selected[index] = descriptor
    return np.array(list(selected))[select_evenly_spaced(selected, max_frames)].tolist()


def _compute_descriptor(image: np.ndarray) -> np.ndarray:
    """Return the coarse edges of `image` as a unit vector that ignores noise and exposure."""
    grey = Image.fromarray(image).convert("F")
    thumbnail = np.asarray(grey.resize(_THUMBNAIL_SIZE, Image.Resampling.BILINEAR))
    edges = thumbnail - gaussian_filter(thumbnail, _BLUR_SIGMA)
    # The square root keeps one high-contrast moving object from dominating the descriptor.
    edges = np.sign(edges) * np.sqrt(np.abs(edges))
    edges -= edges.mean()
    return edges / max(np.linalg.norm(edges), 1.0)
