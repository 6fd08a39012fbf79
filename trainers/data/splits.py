"""Opening of one split. The label encoding and the white level are inferred from all its files."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter

from ..core.errors import InputError, collect_errors, raise_errors
from ..core.settings import compute_digest
from .cache import ArrayCache
from .classes import ClassSet
from .frames import Frames
from .sources.decoding import detect_white_level, extend_white_levels, select_training_level
from .sources.domains import Domain, Role, Split
from .sources.entry import Entry
from .sources.label_encoding import infer_label_encoding
from .sources.labels import LabelEncoding
from .sources.split_index import index_split
from .sources.video import VideoPosition
from .sources.video_sampling import sample_video


def open_split(
    domain: Domain,
    split: Split,
    role: Role,
    classes: ClassSet,
    width: int | None,
    score_on: str = "all",
    cache: ArrayCache | None = None,
    white_levels: tuple[int, ...] = (),
    read_initial_levels: Callable[[], tuple[int, ...]] | None = None,
) -> Frames:
    """Open `split`, which is `domain` or `domain.val`. `domain.image_width` overrides `width`.

    `white_levels` are those of the model, or of the run's training splits that are already open.
    Only a run passes `read_initial_levels`, which returns the white levels of its `start`.
    """
    if role == "paired" and not (split.references or split.dataset or domain.weather):
        raise InputError("the method requires `references`")
    index, digests = index_split(split, role, classes), {}
    # The scan reports an unreadable file later, together with all other invalid files.
    with suppress(InputError):
        digests = index.file_digests
    settings = role, classes, domain.image_width or width, domain.weather, cache or ArrayCache()
    frames = Frames(index.entries, *settings, digests, index.format_notes, index.skipped_files)
    entries = _apply_label_encodings(frames, bool(split.dataset))
    images = [path for entry in entries for path in (entry.image, entry.reference) if path]
    if level := _fetch_inference(frames, images, partial(detect_white_level, images), "white"):
        initial_levels = read_initial_levels() if read_initial_levels else ()
        if read_initial_levels and role != "scored":
            white_levels = (select_training_level(level, initial_levels, white_levels),)
        else:
            white_levels = extend_white_levels((*white_levels, *initial_levels), level)
        frames = replace(frames, white_levels=white_levels)
        levels_text = " or ".join(map(str, white_levels))
        frames.format_notes.append(f"white level of images with more than 8 bits: {levels_text}")
    if index.videos:
        entries += _sample_videos(frames, index.videos, split)
    if role == "scored":
        middle = len(entries) // 2
        entries = {"dev": entries[:middle], "test": entries[middle:]}.get(score_on, entries)
    if not entries:
        raise InputError("`score_on: dev` requires at least two frames")
    return replace(frames, entries=entries)


def _fetch_inference[T](
    frames: Frames, paths: list[Path], infer: Callable[[], T], *key_parts: object
) -> T:
    """Return `infer()` as JSON, cached under `key_parts` and the digests of `paths`."""
    cache = frames.cache if frames.file_digests else ArrayCache()
    key = compute_digest(*key_parts, [frames.file_digests.get(path) for path in paths])
    return cache.fetch_json(key, infer)


def _apply_label_encodings(frames: Frames, is_public_dataset: bool) -> list[Entry]:
    """Infer one encoding for the masks of each part that have the same declared encoding."""
    groups = defaultdict(list)
    for entry in frames.entries:
        if entry.label and not entry.polygons:
            groups[entry.part_index, entry.encoding].append(entry.label)

    def infer_fields(labels: list[Path], declared: LabelEncoding) -> tuple[dict, str]:
        encoding, note = infer_label_encoding(labels, frames.classes, declared)
        return asdict(encoding), note

    inferred = {}
    for (part_index, declared), labels in groups.items():
        note = "the data set's label ids"
        if not (is_public_dataset and declared.ids):
            key = "label encoding fields", hash(declared), frames.classes
            infer = partial(infer_fields, labels, declared)
            fields, note = _fetch_inference(frames, labels, infer, *key)
            inferred[part_index, declared] = TypeAdapter(LabelEncoding).validate_python(fields)
        frames.format_notes.append(f"labels: {note}")
    return [
        replace(entry, encoding=inferred.get((entry.part_index, entry.encoding), entry.encoding))
        for entry in frames.entries
    ]


def _sample_videos(frames: Frames, videos: dict[str, Path], split: Split) -> list[Entry]:
    entries, static_count, rate = [], 0, split.frames_per_second
    errors: list[str] = []
    for name, path in videos.items():
        key_parts = name, frames.get_file_digest(path), rate, frames.settings_digest
        with collect_errors(errors):
            key = compute_digest("video positions", *key_parts)
            index_video = partial(_index_video, frames, name, path, rate)
            positions, video_static_count = frames.cache.fetch_json(key, index_video)
            entries += [_make_video_entry(name, path, VideoPosition(*row)) for row in positions]
            static_count += video_static_count
    raise_errors(errors)
    note = f"{len(entries):,} frames at {rate:g} per second"
    frames.format_notes.append(f"video: {note}, excluding {static_count:,} static frames")
    return split.subsample_frames(entries)


def _index_video(
    frames: Frames, name: str, path: Path, frames_per_second: float
) -> tuple[list[VideoPosition], int]:
    """Return the positions of the sampled frames, and the number of dropped static frames."""
    positions, static_count = [], 0
    for frame, is_static in sample_video(path, frames_per_second):
        static_count += is_static
        if not is_static:
            positions.append(frame.position)
            # Cache the frame now, because random access costs as much as decoding many frames.
            if frames.cache.directory:
                frames.load_arrays(_make_video_entry(name, path, frame.position), frame.to_image())
    return positions, static_count


def _make_video_entry(name: str, path: Path, position: VideoPosition) -> Entry:
    return Entry(f"{name}/{position.number:06d}.png", path, video_position=position)
