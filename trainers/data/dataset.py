"""All splits of a run, decoded and validated before training starts."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..core.errors import InputError, collect_errors, raise_errors
from ..core.fingerprints import load_digests, save_digests
from .cache import ArrayCache
from .config import DataConfig
from .frames import Frames
from .labelled import (
    LabelledFrames,
    Partition,
    drop_empty_frames,
    get_scored_frames,
    partition_frames,
)
from .overlap import (
    ScannedSplit,
    ScannedSplits,
    describe_overlaps,
    exclude_duplicates,
    exclude_scored_frames,
)
from .scan import Scan, scan_frames
from .sources.label_encoding import BINARY
from .sources.split_index import index_split
from .split_id import FingerprintKey, SplitId
from .splits import open_split

_SOURCE = SplitId()


@dataclass(frozen=True)
class TrainingData:
    """The frames for training. The only target labels that it holds are those of `labelled`."""

    source: Frames | None
    targets: dict[str, Frames]
    class_pixels: np.ndarray
    """(source frames, classes) pixel count of each class in each source frame."""
    white_levels: tuple[int, ...] = ()
    """The white levels of the training splits with more than 8 bits per channel, ascending."""
    labelled: dict[str, LabelledFrames] = field(default_factory=dict)
    """The `labelled` frames to train on, by target name."""
    held_out: dict[str, LabelledFrames] = field(default_factory=dict)
    """The frames of `labelled_holdout`, by target name. Only a reward may read them."""


@dataclass(frozen=True)
class ScoringData:
    """The frames that are scored, and never trained on with their labels."""

    source: Frames | None
    targets: dict[str, Frames]
    overlaps: list[str]
    scans: ScannedSplits
    """Every split of the run, including the training splits."""
    held_out: dict[str, Frames]
    """The `labelled` frames of `labelled_fold`, or else of `labelled_holdout`, by target name."""

    @property
    def skipped_file_warnings(self) -> list[str]:
        return [
            f"{split_id}: {warning}"
            for split_id, (frames, _) in self.scans.items()
            for warning in frames.skipped_file_warnings
        ]


def open_data(config: DataConfig, cache: Path | None = None) -> tuple[TrainingData, ScoringData]:
    """Decode every file of `config` once. Raise one `InputError` that lists all invalid files."""
    if cache:
        load_digests(cache)
    scans = _scan_splits(config, ArrayCache(cache) if cache else ArrayCache.create_temporary())
    if cache:
        save_digests(cache)
    val_scans = {split_id: scans[split_id] for split_id in scans if split_id.is_val}
    overlaps: list[str] = []
    for split_id in [key for key in scans if key == _SOURCE or key.is_labelled]:
        scans[split_id], warnings = exclude_scored_frames(split_id, scans[split_id], val_scans)
        overlaps += warnings
    partitions = _partition_labelled_splits(config, scans)
    class_pixels = np.zeros((0, len(config.class_set)), np.int64)
    if config.source:
        if not (class_pixels := scans[_SOURCE][1].class_pixels).any():
            raise InputError("source: every pixel of every label is ignored")
        others = {key: scans[key] for key in scans if key.is_val or key.is_labelled}
        _validate_label_value_255(*scans[_SOURCE], others)
    target_scans = {key: scans[key] for key in scans if key.target and key == SplitId(key.target)}
    overlaps += describe_overlaps(target_scans, val_scans)
    frames = {split_id: scanned[0] for split_id, scanned in scans.items()}

    def collect_frames(parts: dict[str, ScannedSplit]) -> dict[str, LabelledFrames]:
        return {
            name: LabelledFrames.from_scan(part, scans[SplitId(name)])
            for name, part in parts.items()
            if part[0]
        }

    training = TrainingData(
        frames.get(_SOURCE),
        {key.target: frames[key] for key in target_scans if key.target},
        class_pixels,
        _collect_white_levels(scans),
        collect_frames({name: partition.trained for name, partition in partitions.items()}),
        collect_frames({name: partition.held_out for name, partition in partitions.items()}),
    )
    val_targets = {key.target: frames[key] for key in val_scans if key.target}
    held_out = {name: get_scored_frames(config, part) for name, part in partitions.items()}
    held_out = {name: scored for name, scored in held_out.items() if scored}
    val_source = frames.get(SplitId(is_val=True))
    return training, ScoringData(val_source, val_targets, overlaps, scans, held_out)


def _partition_labelled_splits(config: DataConfig, scans: ScannedSplits) -> dict[str, Partition]:
    """Partition each `labelled` split, and remove the scored parts from all training splits."""
    partitions, is_partitioned = {}, config.holdout_fraction or config.labelled_folds
    learned_checksums = config.read_learned_checksums() if is_partitioned else ()
    for name in config.labelled_targets:
        split_id = SplitId(name, is_labelled=True)
        scans[split_id] = drop_empty_frames(split_id, scans[split_id])
        partitions[name] = partition_frames(config, split_id, scans[split_id], learned_checksums)
    scored = [split for _, *splits in partitions.values() for split in splits if split[0]]
    if not scored:
        return partitions
    for split_id in [key for key in scans if not (key.is_val or key.is_labelled)]:
        scans[split_id] = exclude_duplicates(scans[split_id], scored)
        if not scans[split_id][0]:
            raise InputError(f"{split_id}: every frame is held out, so none remains for training")
    return {
        name: partition._replace(trained=exclude_duplicates(partition.trained, scored))
        for name, partition in partitions.items()
    }


def compute_data_fingerprints(config: DataConfig) -> dict[FingerprintKey, str]:
    """Hash the contents and relative names of the files of each split, without decoding them."""
    fingerprints: dict[FingerprintKey, str] = {}
    errors: list[str] = []
    for split_id, (_, split, role, _) in config.list_splits().items():
        with collect_errors(errors, f"{split_id}: "):
            digests = index_split(split, role, config.class_set).compute_fingerprints()
            fingerprints |= {FingerprintKey(key, split_id): digests[key] for key in digests}
    raise_errors(errors)
    return fingerprints


def _scan_splits(config: DataConfig, cache: ArrayCache) -> ScannedSplits:
    scans: ScannedSplits = {}
    errors: list[str] = []
    splits, settings = config.list_splits(), (config.class_set, config.image_width, config.score_on)
    # Training splits come first, because they determine the white levels of the `val` splits.
    for split_id in sorted(splits, key=lambda split_id: split_id.is_val):
        with collect_errors(errors, f"{split_id}: "):
            levels = _collect_white_levels(scans), config.read_initial_white_levels
            frames = open_split(*splits[split_id][:3], *settings, cache, *levels)
            scans[split_id] = frames, scan_frames(frames, str(split_id))
    raise_errors(dict.fromkeys(errors))
    return {split_id: scans[split_id] for split_id in splits}


def _collect_white_levels(scans: ScannedSplits) -> tuple[int, ...]:
    training_splits = (frames for key, (frames, _) in scans.items() if not key.is_val)
    return tuple(sorted({level for frames in training_splits for level in frames.white_levels}))


def _validate_label_value_255(source: Frames, scan: Scan, others: ScannedSplits) -> None:
    """Reject a split in which 255 could mean either the second class or `IGNORE`."""
    has_ignored_pixels = scan.class_pixels.sum() < scan.sizes.prod(1).sum()
    if has_ignored_pixels and source.entries[0].label and not source.entries[0].encoding.ids:
        for split_id, (frames, _) in others.items():
            if frames.entries[0].encoding.ids == BINARY.ids:
                first, second = source.classes.names
                raise InputError(
                    f"{split_id}: label value 255 is ambiguous, because these labels contain only "
                    "0 and 255 and the source ignores 255; set "
                    f"`label_map: {{0: {first}, 255: {second}}}`, or `255: ignore`"
                )
