"""A target's `labelled` frames: their partition, their weight in the loss, and their crops."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..core.errors import InputError
from .batches import HostCrops, sample_host_crops
from .class_sampling import ClassSampler
from .config import DataConfig
from .frames import Frames
from .overlap import ScannedSplit, find_duplicate_indices, select_frames
from .split_id import SplitId

# A few frames overfit at weight 1, and many frames need several batches per step.
_FRAMES_PER_UNIT_WEIGHT, _MIN_WEIGHT, _MAX_WEIGHT = 20, 0.25, 4
# Nearly uniform over the classes. A lower value would repeat the few pixels of the rarest ones.
_SAMPLING_TEMPERATURE = 1.0
# A class in fewer frames is sampled less often, so that one wrong label cannot dominate it.
_FULL_RATE_FRAME_COUNT = 20


class LabelledFrames(NamedTuple):
    frames: Frames
    sampler: ClassSampler
    checksums: list[int]
    """The checksum of each frame's full-size pixels."""
    target_indices: set[int]
    """The indices of the copies of `frames` among the target's `images`."""

    @classmethod
    def from_scan(cls, split: ScannedSplit, target: ScannedSplit) -> LabelledFrames:
        frames, scan = split
        sampler, checksums = ClassSampler(scan.class_pixels), scan.checksums[:, 1].tolist()
        return cls(frames, sampler, checksums, find_duplicate_indices(target, [split]))


class Partition(NamedTuple):
    trained: ScannedSplit
    held_out: ScannedSplit
    fold: ScannedSplit
    """The frames of `labelled_fold`, which not even a reward reads."""


def compute_labelled_weight(splits: Iterable[LabelledFrames]) -> float:
    """Return the loss weight of a stage's `splits`. A step samples its ceiling in batches."""
    frame_count = sum(len(split.frames) for split in splits)
    return min(max(frame_count / _FRAMES_PER_UNIT_WEIGHT, _MIN_WEIGHT), _MAX_WEIGHT)


def sample_labelled_crops(
    split: LabelledFrames,
    crop_count: int,
    size: tuple[int, int],
    rng: np.random.Generator,
    rows: slice = slice(None),
) -> HostCrops:
    """Sample crops that each contain a sampled class."""
    probabilities = split.sampler.compute_probabilities(_SAMPLING_TEMPERATURE)
    frame_counts = np.array([len(indices) for indices in split.sampler.frame_indices])
    weights = probabilities * frame_counts.clip(max=_FULL_RATE_FRAME_COUNT)
    class_samples = split.sampler.sample_frames(weights / weights.sum(), crop_count, rng)
    return sample_host_crops([split.frames], crop_count, size, rng, class_samples, rows)


def drop_empty_frames(split_id: SplitId, split: ScannedSplit) -> ScannedSplit:
    """Return `split` without the frames in which no pixel is labelled."""
    has_pixels = split[1].class_pixels.any(1)
    if not has_pixels.any():
        raise InputError(f"{split_id}: every pixel of every label is ignored")
    return select_frames(split, np.flatnonzero(has_pixels), "no pixel is labelled")


def partition_frames(
    config: DataConfig, split_id: SplitId, split: ScannedSplit, learned_checksums: Collection[int]
) -> Partition:
    """Split into consecutive blocks in name order, because neighbouring frames are often alike.

    A frame with one of `learned_checksums` is never scored, because `start` or `guide` knows it.
    """
    indices = np.arange(len(split[0]))
    unseen = indices[~np.isin(split[1].checksums[:, 1], list(learned_checksums))]
    held_out = fold = indices[:0]
    if fraction := config.holdout_fraction:
        held_out = unseen[-max(1, round(fraction * len(indices))) :]
        if not len(held_out):
            raise InputError(
                f"{split_id}: no frame can be held out, because `start` or `guide` was trained on "
                "all of them; label further frames"
            )
    trained = np.setdiff1d(indices, held_out)
    if fold_count := config.labelled_folds:
        if len(trained) < fold_count:
            raise InputError(
                f"labelled_folds: {fold_count} folds require at least {fold_count} frames, "
                f"but {split_id} has {len(trained)} to train on"
            )
        if config.labelled_fold is not None:
            fold = np.intersect1d(np.array_split(trained, fold_count)[config.labelled_fold], unseen)
    parts = np.setdiff1d(trained, fold), held_out, fold
    return Partition(*(select_frames(split, part) for part in parts))


def get_scored_frames(config: DataConfig, partition: Partition) -> Frames:
    """Return the run's fold, or else the held-out frames, with labels at their full size."""
    frames, _ = partition.held_out if config.labelled_fold is None else partition.fold
    return replace(frames, role="scored")
