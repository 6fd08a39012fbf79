"""Sampling of video frames at a fixed rate, with detection of static frames."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..progress import track_progress
from .video import VideoFrame, read_duration, read_video

_THUMBNAIL_SIZE = 64, 36
# A clock overlay or a blinking light changes fewer thumbnail pixels; camera motion far more.
_MIN_CHANGED_FRACTION = 0.02
_MIN_DIFFERENCE, _MIN_DIFFERENCE_PER_STD = 3, 0.15


def sample_video(path: Path, frames_per_second: float) -> Iterator[tuple[VideoFrame, bool]]:
    """Yield each sampled frame, and whether it duplicates the last non-static frame."""
    last_tick, reference = -1, None
    with track_progress(f"Indexing {path.name}", read_duration(path)) as update_progress:
        for frame in read_video(path):
            # Some containers round timestamps to milliseconds.
            tick = math.floor((frame.seconds + 0.002) * frames_per_second)
            if tick > last_tick:
                last_tick, thumbnail = tick, _compute_thumbnail(frame)
                is_static = reference is not None and _is_static(reference, thumbnail)
                reference = reference if is_static else thumbnail
                yield frame, is_static
                update_progress(frame.seconds)


def _compute_thumbnail(frame: VideoFrame) -> np.ndarray:
    thumbnail = frame.decoded.reformat(*_THUMBNAIL_SIZE, "gray", interpolation="AREA")
    return thumbnail.to_ndarray().astype(np.float32)


def _is_static(reference: np.ndarray, thumbnail: np.ndarray) -> bool:
    difference = thumbnail - reference
    # Automatic exposure shifts all pixels equally.
    shift = np.median(difference).clip(-3 * _MIN_DIFFERENCE, 3 * _MIN_DIFFERENCE)
    # The threshold scales with the contrast, which is low in fog and at night.
    threshold = max(_MIN_DIFFERENCE, _MIN_DIFFERENCE_PER_STD * reference.std())
    return bool((np.abs(difference - shift) > threshold).mean() < _MIN_CHANGED_FRACTION)
