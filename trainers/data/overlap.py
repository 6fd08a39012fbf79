"""Detection of scored frames that also occur in a training split, which would inflate scores."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ..core.errors import InputError
from .frames import Frames
from .scan import Scan
from .sources.directories import strip_extension
from .sources.public_datasets import GOPRO_FRAME
from .split_id import SplitId

ScannedSplit = tuple[Frames, Scan]
ScannedSplits = dict[SplitId, ScannedSplit]
# The change of thumbnail pixels that JPEG compression or scaling can cause, in grey levels.
_MAX_DIFFERENCE, _MAX_MEAN_DIFFERENCE = 12, 1.5


def describe_overlaps(training_splits: ScannedSplits, val_splits: ScannedSplits) -> list[str]:
    """Return one warning for each pair of a training split and a `val` with common frames."""
    indexes = {split_id: _DuplicateIndex(*split) for split_id, split in training_splits.items()}
    return [
        f"{duplicate_count} of the {len(split[0])} scored frames of {val_id} "
        f"are in the training set of {training_id}"
        for val_id, split in val_splits.items()
        for training_id, index in indexes.items()
        if (duplicate_count := sum(map(bool, index.find_duplicates(*split))))
    ]


def exclude_scored_frames(
    split_id: SplitId, split: ScannedSplit, val_splits: ScannedSplits
) -> tuple[ScannedSplit, list[str]]:
    """Return `split` without the frames of `val_splits`, and a warning for each affected `val`."""
    # Labelling tools rename and recompress the frames that they export.
    duplicate_index, warnings = _DuplicateIndex(*split, ignore_names=split_id.is_labelled), []
    is_retained = np.ones(len(split[0]), bool)
    for val_id, val in val_splits.items():
        if duplicates := list(filter(None, duplicate_index.find_duplicates(*val))):
            is_retained[list(set().union(*duplicates))] = False
            warnings.append(
                f"{len(duplicates)} of the {len(val[0])} scored frames of {val_id} are also in "
                f"{split_id if split_id.target else 'the source'}; they are excluded from it, "
                "so that their labels are never trained on"
            )
    if not is_retained.any():
        raise InputError(
            f"{split_id}: every frame is also in a `val`, so none remains for training"
        )
    return select_frames(split, np.flatnonzero(is_retained), "also in a `val`"), warnings


def find_duplicate_indices(split: ScannedSplit, others: Iterable[ScannedSplit]) -> set[int]:
    """Return the indices in `split` of the copies, under any name, of the frames of `others`."""
    duplicate_index = _DuplicateIndex(*split, ignore_names=True)
    return set().union(
        *(found for other in others for found in duplicate_index.find_duplicates(*other))
    )


def exclude_duplicates(split: ScannedSplit, others: Iterable[ScannedSplit]) -> ScannedSplit:
    duplicates = list(find_duplicate_indices(split, others))
    return select_frames(split, np.setdiff1d(range(len(split[0])), duplicates))


def select_frames(split: ScannedSplit, indices: np.ndarray, reason: str = "") -> ScannedSplit:
    """Return the frames at `indices`. With a `reason`, report the others as skipped files."""
    frames, scan = split
    if len(indices) == len(frames):
        return split
    skipped_files = frames.skipped_files
    if reason:
        skipped = np.setdiff1d(range(len(frames)), indices)
        skipped_files = skipped_files | {reason: [frames.entries[index].name for index in skipped]}
    entries = [frames.entries[index] for index in indices]
    frames = replace(frames, entries=entries, skipped_files=skipped_files)
    return frames, Scan(*(column[indices] for column in scan))


def is_near_duplicate(thumbnails: np.ndarray, thumbnail: np.ndarray) -> np.ndarray:
    """Test which of `thumbnails` (N, 16, 16) is a rescaled or recompressed copy of `thumbnail`."""
    difference = np.abs(thumbnails.astype(int) - thumbnail)
    max_mean = min(_MAX_MEAN_DIFFERENCE, thumbnail.std() / 10)
    return (difference.max((1, 2)) <= _MAX_DIFFERENCE) & (difference.mean((1, 2)) <= max_mean)


class _DuplicateIndex:
    """An index of one split for duplicate lookup.

    Two frames are duplicates if their pixels before weather rendering are equal, if their ACDC or
    Dark Zurich names are equal, or if their file stems are equal and their thumbnails similar.
    With `ignore_names`, similar thumbnails suffice.
    """

    def __init__(self, frames: Frames, scan: Scan, ignore_names: bool = False) -> None:
        self.thumbnails, self.ignore_names = scan.thumbnails, ignore_names
        self.means = scan.thumbnails.mean((1, 2))
        self.indices_by_key = defaultdict(list)
        self.indices_by_stem = defaultdict(list)
        for index, (keys, stem) in enumerate(_iterate_frame_keys(frames, scan)):
            self.indices_by_stem[stem].append(index)
            for key in keys:
                self.indices_by_key[key].append(index)

    def find_duplicates(self, frames: Frames, scan: Scan) -> Iterator[set[int]]:
        """Yield, for each of `frames`, the indices of its duplicates in the indexed split."""
        frame_keys = _iterate_frame_keys(frames, scan)
        for (keys, stem), thumbnail in zip(frame_keys, scan.thumbnails, strict=True):
            duplicates = {index for key in keys for index in self.indices_by_key.get(key, ())}
            candidates = self.indices_by_stem.get(stem)
            if self.ignore_names:
                is_close = abs(self.means - thumbnail.mean()) <= _MAX_MEAN_DIFFERENCE
                candidates = np.flatnonzero(is_close).tolist()
            if candidates:
                is_duplicate = is_near_duplicate(self.thumbnails[candidates], thumbnail)
                duplicates.update(np.compress(is_duplicate, candidates).tolist())
            yield duplicates


def _iterate_frame_keys(frames: Frames, scan: Scan) -> Iterator[tuple[set[object], str]]:
    for entry, checksums in zip(frames.entries, scan.checksums.tolist(), strict=True):
        stem = strip_extension(entry.name.rpartition("/")[2])
        keys: set[object] = {*checksums} if entry.image else {entry.name}
        if public_name := GOPRO_FRAME.match(stem):
            keys.add(public_name[0])
        yield keys, stem
