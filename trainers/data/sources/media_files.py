"""Classification of the files at `images` into images, videos, masks and skipped files."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...core.errors import InputError, raise_errors
from .decoding import open_image, open_image_header
from .directories import is_image, strip_extension, walk_files
from .domains import Split
from .video import find_unused_streams, is_video

_MAX_LISTED_NAMES = 10
_MASK_WORDS = r"masks?|labels?|label(train)?ids|annot(ation)?s?|gt(fine|coarse)?|ground_?truth"
_MASK_DIRECTORY = re.compile(rf"(^|/)({_MASK_WORDS})/", re.IGNORECASE)
_MASK_SUFFIX = re.compile(
    rf"[_.-]({_MASK_WORDS}|gt(fine|coarse)?_[a-z_]+|train_id)$", re.IGNORECASE
)
_JPEG_SUFFIXES = ".jpg", ".jpeg"
_SAMPLES_PER_GROUP, _MAX_COLOURS, _MAX_GREY_VALUES, _MIN_UNIFORM_FRACTION = 3, 64, 20, 0.8


class MediaFiles(NamedTuple):
    directory: Path
    images: dict[str, Path]
    """The images that `include` and `image_list` select, keyed by relative name."""
    videos: dict[str, Path]
    all_images: dict[str, Path]
    """The selected and the unselected images, without masks and references."""
    skipped_files: dict[str, list[str]]


def find_media_files(split: Split, allow_videos: bool) -> MediaFiles:
    """List the files at `split.images`. Raise `InputError` if there is no image or video."""
    root = split.images
    assert isinstance(root, Path) and not isinstance(split.labels, tuple)
    if allow_videos and root.is_file() and not is_image(root.name):
        # A constant name keeps the fingerprint of a moved or renamed video.
        return MediaFiles(root.parent, {}, {"video": root}, {}, find_unused_streams([root]))
    listing, is_selected = walk_files(root, include_outputs=False), split.make_name_filter()
    image_files = {name: path for name, path in listing.files.items() if is_image(name)}
    nested = [path for path in (split.labels, split.references) if path and root in path.parents]
    candidates = {
        name: path
        for name, path in image_files.items()
        if not any(map(path.is_relative_to, nested))
    }
    masks = _detect_masks(candidates)
    all_images = {name: path for name, path in candidates.items() if name not in masks}
    media = MediaFiles(root, {}, {}, all_images, defaultdict(list, listing.skipped_files))
    for name, path in listing.files.items():
        if not is_selected(name):
            continue
        if name in all_images:
            media.images[name] = path
        elif allow_videos and is_video(name):
            media.videos[name] = path
        else:
            media.skipped_files[_get_skip_reason(name, path)].append(name)
    if not (media.images or media.videos):
        patterns = f" match {', '.join(split.include)}" if image_files and split.include else ""
        media_types = "images or videos" if allow_videos and not patterns else "images"
        warnings = describe_skipped_files(media.skipped_files)
        raise InputError("\n".join([f"{root}: no {media_types}{patterns}", *warnings]))
    if split.image_list:
        missing_names = sorted(split.read_image_list() - listing.files.keys())
        raise_errors(f"{split.image_list}: {root} has no {name}" for name in missing_names)
    media.skipped_files.update(find_unused_streams(media.videos.values()))
    return media


def describe_skipped_files(skipped_files: dict[str, list[str]]) -> list[str]:
    """Return one warning for each reason, with the count and the first names."""
    return [
        f"skipped {len(names):,} ({reason}): {', '.join(names[:_MAX_LISTED_NAMES])}"
        + (f" and {excess:,} more" if (excess := len(names) - _MAX_LISTED_NAMES) > 0 else "")
        for reason, names in skipped_files.items()
    ]


def _get_skip_reason(name: str, path: Path) -> str:
    if is_image(name):
        return "a label or reference, not a frame"
    if is_video(name):
        return "a video, whose frames have no labels or references"
    if name.lower().endswith((".heic", ".heif")):
        return "HEIC, which must be converted to JPEG or PNG"
    return "not a supported image or video format" if path.exists() else "a broken link"


def _detect_masks(images: Mapping[str, Path]) -> set[str]:
    """Return the names of the masks among `images`.

    A mask has a typical mask name, or is named after another image and has few, uniform colours.
    Names are tested first, so that as few labels as possible are opened.
    """
    masks = set(filter(_has_mask_name, images))
    names_by_stem = defaultdict(list)
    for name in images:
        if name not in masks:
            names_by_stem[strip_extension(name.rpartition("/")[2])].append(name)
    # Candidates with the same directory and suffix form a group, which a sample classifies.
    groups = defaultdict(list)
    for stem, names in names_by_stem.items():
        for name in names:
            is_jpeg = name.lower().endswith(_JPEG_SUFFIXES)
            if not is_jpeg and (match := _find_related_images(name, stem, names_by_stem)):
                prefix, related_names = match
                directory, _, file_name = name.rpartition("/")
                groups[directory, file_name[len(prefix) :]].append((name, related_names))
    for members in groups.values():
        if all(
            _has_mask_content(images[name])
            and not all(_has_mask_content(images[related]) for related in related_names)
            for name, related_names in members[:: -(-len(members) // _SAMPLES_PER_GROUP)]
        ):
            masks.update(name for name, _ in members)
    return masks if len(masks) < len(images) else set()


def _has_mask_name(name: str) -> bool:
    is_in_mask_directory = "/" in name and _MASK_DIRECTORY.search(name)
    return bool(is_in_mask_directory or _MASK_SUFFIX.search(strip_extension(name)))


def _find_related_images(
    name: str, stem: str, names_by_stem: Mapping[str, list[str]]
) -> tuple[str, list[str]] | None:
    """Return the longest prefix of `stem` that is the stem of other images, and up to 8 of them."""
    prefixes = [*(stem[: match.start()] for match in re.finditer("[_. -]", stem)), stem]
    for prefix in reversed(prefixes):
        if related_names := [other for other in names_by_stem.get(prefix, ())[:8] if other != name]:
            return prefix, related_names
    return None


def _has_mask_content(path: Path) -> bool:
    if path.suffix.lower() in _JPEG_SUFFIXES:
        return False
    try:
        with open_image_header(path) as header:
            is_rgb_png = header.format == "PNG" and header.mode.startswith("RGB")
            # A mask compresses to less than half a byte per pixel.
            if is_rgb_png and path.stat().st_size > 4096 + header.width * header.height / 2:
                return False
        image = open_image(path)
    except InputError:
        return False
    pixels = np.asarray(image)
    mode = "I" if pixels.ndim == 2 and image.mode != "P" else "RGB"
    if not (colours := image.convert(mode).getcolors(_MAX_COLOURS)):
        return False
    if pixels.ndim == 2 and len(colours) <= _MAX_GREY_VALUES:
        return True
    return image.width > 1 and (pixels[:, 1:] == pixels[:, :-1]).mean() > _MIN_UNIFORM_FRACTION
