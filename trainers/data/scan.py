"""One decoding pass over a split, which finds invalid files and counts class pixels."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from ..core.errors import InputError, raise_errors
from .cache import Arrays
from .frames import Frames
from .progress import track_progress
from .sources.entry import Entry


class Scan(NamedTuple):
    class_pixels: np.ndarray
    """(frames, classes) pixel counts; zero for unlabelled frames."""
    checksums: np.ndarray
    """(frames, 2) checksums of the scaled and the full-size image, before weather rendering."""
    thumbnails: np.ndarray
    """(frames, 16, 16) greyscale images, before weather rendering."""
    sizes: np.ndarray
    """(frames, 2) height and width after scaling."""


def scan_frames(frames: Frames, title: str) -> Scan:
    """Decode all `frames`. Raise one `InputError` that lists every invalid file."""
    try:
        key = frames.get_fingerprint()
    except InputError:
        # A file is missing or a link is broken. The uncached scan reports all such files.
        return Scan(**_compute_scan(frames, title))
    arrays = frames.cache.fetch_arrays(key, lambda: _compute_scan(frames, title))
    # Copy the memory-mapped arrays, because the cache may be deleted while they are in use.
    return Scan(**{name: array.copy() for name, array in arrays.items()})


def _compute_scan(frames: Frames, title: str) -> Arrays:
    rows, pool = [], ThreadPoolExecutor(torch.get_num_threads())
    try:
        with track_progress(f"Reading {title}", len(frames)) as update_progress:
            for row in pool.map(partial(_scan_frame, frames), frames.entries):
                rows.append(row)
                update_progress(len(rows))
    finally:
        pool.shutdown(cancel_futures=True)
    raise_errors(row for row in rows if isinstance(row, str))
    columns = zip(*rows, strict=True)
    return {name: np.array(column) for name, column in zip(Scan._fields, columns, strict=True)}


def _scan_frame(frames: Frames, entry: Entry) -> tuple[np.ndarray, ...] | str:
    """Return the `Scan` row of `entry`, or the error message if one of its files is invalid."""
    try:
        arrays = frames.load_arrays(entry)
    except InputError as error:
        return str(error)
    pixel_counts = np.zeros(len(frames.classes), np.int64)
    if "label" in arrays:
        pixel_counts += Image.fromarray(arrays["label"]).histogram()[: len(pixel_counts)]
    size = np.array(arrays["image"].shape[:2])
    return pixel_counts, arrays["checksums"].copy(), arrays["thumbnail"].copy(), size
