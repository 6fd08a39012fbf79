"""Sliding-window inference: overlapping windows, and the average of their logits."""

from collections.abc import Iterable, Sequence
from itertools import chain

from torch import Tensor

from .segmenter import Box, upsample_logits


def compute_window_boxes(size: Sequence[int], window: int) -> list[Box]:
    """Tile `size` with stride `window // 2`. The last window of each axis ends at the border."""
    rows, columns = (
        [
            slice(start, min(length, start + window))
            for start in (*range(0, length - window, window // 2), max(0, length - window))
        ]
        for length in size
    )
    return [(row, column) for row in rows for column in columns]


def scale_box(box: Box, size: Sequence[int], grid_size: Sequence[int]) -> Box:
    """Convert `box` from an image of `size` to a coarser grid of `grid_size`."""
    row, column = (
        slice(round(span.start * grid_length / length), round(span.stop * grid_length / length))
        for span, length, grid_length in zip(box, size, grid_size, strict=True)
    )
    return row, column


def stitch_windows(windows: Iterable[tuple[Box, Tensor]], size: Sequence[int]) -> Tensor:
    """Average the logits (B, C, h, w), each resized to its box. Uncovered pixels are zero."""
    windows = iter(windows)
    first = next(windows)
    total, counts = first[1].new_zeros(*first[1].shape[:2], *size), first[1].new_zeros(*size)
    for (rows, columns), logits in chain([first], windows):
        box_size = rows.stop - rows.start, columns.stop - columns.start
        total[..., rows, columns].add_(upsample_logits(logits, box_size))
        counts[rows, columns].add_(1)
    return total / counts.clamp_min(1)
