"""Resolution of a split's config to the files of its frames."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ...core.errors import InputError, collect_errors, raise_errors
from ...core.fetch import fetch_input
from ...core.fingerprints import compute_file_digests
from ...core.settings import compute_digest
from ..classes import ClassSet
from ..split_id import FileType
from .annotations.boxes import assign_box_classes, find_empty_boxes, find_unmapped_names
from .annotations.matching import ANNOTATION_SUFFIXES, match_annotations
from .annotations.polygons import assign_polygon_classes, find_empty_polygons
from .decoding import read_image_size
from .directories import is_image, strip_extension, walk_files
from .domains import Role, Split
from .entry import Entry
from .labels import CITYSCAPES_IDS, TRAIN_IDS, parse_label_map
from .media_files import MediaFiles, find_media_files
from .pairing import pair_files
from .public_datasets import list_public_entries

_UNMATCHED = "labels that match no image"


@dataclass
class SplitIndex:
    entries: list[Entry] = field(default_factory=list)
    videos: dict[str, Path] = field(default_factory=dict)
    format_notes: list[str] = field(default_factory=list)
    skipped_files: dict[str, list[str]] = field(default_factory=dict)

    @cached_property
    def file_digests(self) -> dict[Path, str]:
        paths = [*(path for entry in self.entries for path in entry.files), *self.videos.values()]
        return dict(zip(paths, compute_file_digests(paths), strict=True))

    def compute_fingerprints(self) -> dict[FileType, str]:
        """Hash the frame names and the file contents, for each file type in the split."""
        entries, names = self.entries, [*(entry.name for entry in self.entries), *self.videos]
        annotations = [entry.boxes for entry in entries if entry.boxes]
        paths_by_type: dict[FileType, list[Path]] = {
            "images": [*(entry.image for entry in entries if entry.image), *self.videos.values()],
            "labels": [entry.label for entry in entries if entry.label],
            "references": [entry.reference for entry in entries if entry.reference],
            "boxes": [annotation.file for annotation in annotations if annotation.file],
        }
        # YOLO stores class names outside the label files, so they are hashed separately.
        yolo_files = [annotation for annotation in annotations if annotation.format == "YOLO"]
        yolo_names = [[shape.name for shape in annotation.shapes] for annotation in yolo_files]
        fingerprints = {}
        for file_type, paths in paths_by_type.items():
            if paths or file_type == "images":
                digests = [self.file_digests[path] for path in paths]
                box_names = yolo_names if file_type == "boxes" else []
                fingerprints[file_type] = compute_digest(names, digests, *box_names)
        return fingerprints


def index_split(split: Split, role: Role, classes: ClassSet) -> SplitIndex:
    if isinstance(split.images, tuple):
        return _index_parts(split.list_parts(), role, classes)
    has_labels, has_references = role in ("labelled", "scored"), role == "paired"
    if split.scenes:
        numbers = range(split.offset, split.offset + split.scenes * split.every, split.every)
        return SplitIndex([Entry(f"scene-{number}") for number in numbers])
    _fetch_split(split, has_labels, has_references)
    if split.dataset and split.root and split.split:
        if has_labels and not classes.is_cityscapes:
            raise InputError(f"the labels of {split.dataset} require `classes: cityscapes`")
        entries = list_public_entries(
            split.dataset, split.root, split.split, split.condition, has_labels, has_references
        )
        is_selected = split.make_name_filter()
        entries = [entry for entry in entries if is_selected(entry.name)]
        return SplitIndex(split.subsample_frames(entries))
    reference_directory = split.references if has_references else None
    media = find_media_files(split, allow_videos=not (has_labels or reference_directory))
    index = SplitIndex(videos=media.videos, skipped_files=defaultdict(list, media.skipped_files))
    if not media.images:
        return index
    images = dict(split.subsample_frames(list(media.images.items())))
    if has_labels and split.boxes:
        _add_annotated_entries(index, images, media, split, classes)
    elif has_labels and split.labels:
        _add_labelled_entries(index, images, media, split, classes)
    else:
        references = {}
        if reference_directory:
            candidates = _select_other_images(walk_files(reference_directory).files, media)
            references = pair_files(images, candidates, reference_directory, "reference")
        index.entries = [
            Entry(name, image, reference=references.get(name)) for name, image in images.items()
        ]
    # A label in the image directory is not a frame, but it is used, so it needs no warning.
    entries = index.entries if any(index.skipped_files.values()) else []
    used_paths = {path for entry in entries for path in entry.files}
    index.skipped_files = {
        reason: unused_names
        for reason, names in index.skipped_files.items()
        if (unused_names := [name for name in names if media.directory / name not in used_paths])
    }
    return index


def _index_parts(parts: list[Split], role: Role, classes: ClassSet) -> SplitIndex:
    """Concatenate `parts`. A name starts with its part's index, so that all names are unique."""
    merged = SplitIndex()
    errors: list[str] = []
    for part_index, part in enumerate(parts):
        with collect_errors(errors):
            index, prefix = index_split(part, role, classes), f"{part_index}/"
            merged.entries += [
                replace(entry, name=prefix + entry.name, part_index=part_index)
                for entry in index.entries
            ]
            merged.videos |= {prefix + name: path for name, path in index.videos.items()}
            merged.format_notes += index.format_notes
            for reason, names in index.skipped_files.items():
                merged.skipped_files.setdefault(reason, []).extend(prefix + name for name in names)
    raise_errors(errors)
    return merged


def _fetch_split(split: Split, has_labels: bool, has_references: bool) -> None:
    paths = [split.images, split.root, split.image_list]
    paths += [split.labels, split.boxes] * has_labels + [split.references] * has_references
    for path in paths:
        if isinstance(path, Path):
            fetch_input(path)


def _add_labelled_entries(
    index: SplitIndex, images: dict[str, Path], media: MediaFiles, split: Split, classes: ClassSet
) -> None:
    assert isinstance(split.labels, Path)
    files = {} if split.labels.is_file() else walk_files(split.labels).files
    masks = _select_other_images(files, media)
    # JPEG files beside annotation files are the tool's copies of the images, not masks.
    has_masks = any(not name.lower().endswith((".jpg", ".jpeg")) for name in masks)
    has_annotations = any(name.lower().endswith(ANNOTATION_SUFFIXES) for name in files)
    if split.labels.is_file() or (has_annotations and not has_masks):
        _add_annotated_entries(index, images, media, split, classes)
        return
    labels = pair_files(images, masks, split.labels, "label", split.label_suffix)
    declared = parse_label_map(split.label_map, classes) if split.label_map else None
    for name, image in images.items():
        has_label_ids = strip_extension(labels[name].name).endswith("_labelIds")
        default = CITYSCAPES_IDS if has_label_ids and classes.is_cityscapes else TRAIN_IDS
        index.entries.append(Entry(name, image, labels[name], declared or default))
    name = next(iter(images))
    index.format_notes.append(f"pairing: for example, {name} with {labels[name].name}")
    # If the config selects a subset of the images, unused masks are expected.
    if len(images) == len(media.all_images):
        used_paths = set(labels.values())
        index.skipped_files[_UNMATCHED] += [name for name in masks if masks[name] not in used_paths]


def _add_annotated_entries(
    index: SplitIndex, images: dict[str, Path], media: MediaFiles, split: Split, classes: ClassSet
) -> None:
    location = split.boxes or split.labels
    assert isinstance(location, Path)
    if isinstance(split.label_map, str):
        raise InputError("for boxes and polygons, `label_map` must map names, like {truck: car}")
    annotations, unmatched_names = match_annotations(images, media.all_images, location)
    assign_classes = assign_box_classes if split.boxes else assign_polygon_classes
    annotations, note = assign_classes(annotations, split.label_map or {}, classes, location)
    index.format_notes.append(note)
    index.skipped_files[_UNMATCHED] += unmatched_names
    index.skipped_files["box names without a scored class or `label_map` entry"] += (
        find_unmapped_names(annotations.values(), split.label_map or {})
    )
    find_empty_shapes = find_empty_boxes if split.boxes else find_empty_polygons
    for name, image in images.items():
        annotation = annotations[name]
        if split.boxes:
            index.entries.append(Entry(name, image, boxes=annotation))
        else:
            index.entries.append(Entry(name, image, annotation.file, polygons=annotation))
        if annotation.file and annotation.shapes:
            width, height = annotation.size or read_image_size(image)
            index.skipped_files["annotations that label no pixel"] += [
                f"{annotation.file.name} {shape.location}"
                for shape in find_empty_shapes(annotation, height, width)
            ]
    if count := sum(annotation.file is None for annotation in annotations.values()):
        index.format_notes.append(f"{count} images have no YOLO file, and so contain no object")


def _select_other_images(files: dict[str, Path], media: MediaFiles) -> dict[str, Path]:
    """Select the image files among `files` that are not frames of the split."""
    frames = set(media.all_images.values())
    return {name: path for name, path in files.items() if is_image(name) and path not in frames}
