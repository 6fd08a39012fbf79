"""Matching of images to annotations, in any of the supported formats."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from ....core.errors import InputError, collect_errors, raise_errors
from ..directories import IMAGE_SUFFIXES, strip_extension, walk_files
from .coco import read_coco
from .formats import is_labelme, read_labelme, read_voc
from .label_studio import is_label_studio, read_label_studio
from .shapes import Annotation
from .yolo import NAME_LIST_FILES, has_yolo_rows, read_yolo, read_yolo_schema

ANNOTATION_SUFFIXES = ".xml", ".json", ".txt"
_EXTENSIONS = "|".join(suffix[1:] for suffix in IMAGE_SUFFIXES)
# Roboflow's hash suffix, or an image extension within the stem.
_EXPORT_SUFFIX = re.compile(rf"_({_EXTENSIONS})\.rf\.\w+$|\.({_EXTENSIONS})$")
# Label Studio's hash prefix, in a normalised stem.
_EXPORT_PREFIX = re.compile(r"^(\d+-)?[0-9a-f]{8}-")

Matches = tuple[dict[str, Annotation], list[str]]
"""The annotation of each image name, and the names of the annotations that match no image."""


def match_annotations(
    images: Mapping[str, Path], all_images: Mapping[str, Path], location: Path
) -> Matches:
    """Read the annotations of `images`, which are a subset of `all_images`.

    `location` is a COCO or Label Studio file, or a directory with one such file or one per image.
    """
    if location.is_file():
        return _match_single_file(images, all_images, location)
    files = {
        name: path
        for name, path in walk_files(location).files.items()
        if name.lower().endswith(ANNOTATION_SUFFIXES) and path.name not in NAME_LIST_FILES
    }
    names_by_suffix = {
        suffix: [name for name in files if name.lower().endswith(suffix)]
        for suffix in ANNOTATION_SUFFIXES
    }
    pairs = {suffix: _pair_names(all_images, names) for suffix, names in names_by_suffix.items()}
    suffix = max(pairs, key=lambda suffix: len(images.keys() & pairs[suffix].keys()))
    paths = {image: files[name] for image, name in pairs[suffix].items() if image in images}
    if not paths:
        json_files = [files[name] for name in names_by_suffix[".json"]]
        if len(json_files) == 1 and not is_labelme(json_files[0]):
            return _match_single_file(images, all_images, json_files[0])
        raise InputError(
            f"{location}: no file is named like an image, such as {strip_extension(min(images))}"
            ".xml, .txt or .json; for COCO, give the path of the .json file"
        )
    unmatched_names = sorted({*names_by_suffix[suffix]} - {*pairs[suffix].values()})
    unpaired_images = [name for name in images if name not in paths]
    annotations: dict[str, Annotation] = {}
    read_file: Callable[[Path], Annotation]
    if suffix == ".txt":
        read_file = partial(read_yolo, schema=read_yolo_schema(location, paths.values()))
        # An image without a YOLO file has no objects, unless an unused file could be its labels.
        annotations = dict.fromkeys(images, Annotation("YOLO", None, None, ()))
        unused_name = next((name for name in unmatched_names if has_yolo_rows(files[name])), None)
        pairing_errors = [
            f"{images[name]}: has no .txt file, while {location / candidate} is unused; rename or "
            "remove that file, or add an empty .txt file if the image has no objects"
            for name in unpaired_images
            if (candidate := pairs[".xml"].get(name) or pairs[".json"].get(name) or unused_name)
        ]
    else:
        read_file = read_voc if suffix == ".xml" else read_labelme
        message = f"no {suffix} file with the same name in {location}"
        pairing_errors = [f"{images[name]}: {message}" for name in unpaired_images]
    parse_errors: list[str] = []
    for name, path in paths.items():
        with collect_errors(parse_errors):
            annotations[name] = read_file(path)
    raise_errors(parse_errors + pairing_errors)
    return annotations, unmatched_names


def _pair_names(image_names: Collection[str], file_names: Iterable[str]) -> dict[str, str]:
    """Map image names to file names: by stem, or else by a unique name before export."""
    files_by_stem = {strip_extension(name): name for name in file_names}
    stems = {name: strip_extension(name) for name in image_names}
    pairs = {name: files_by_stem[stem] for name, stem in stems.items() if stem in files_by_stem}
    unused_files = _group_by_original_stem({*files_by_stem.values()} - {*pairs.values()})
    candidates = {}
    for name in {*image_names} - {*pairs}:
        same_stem = unused_files[_normalise_stem(name)]
        candidates[name] = [file for file in same_stem if Path(file).parent == Path(name).parent]
    use_counts = Counter(file for files in candidates.values() for file in files)
    unique = {name: files[0] for name, files in candidates.items() if len(files) == 1}
    return pairs | {name: file for name, file in unique.items() if use_counts[file] == 1}


def _group_by_original_stem(file_names: Iterable[str]) -> dict[str, list[str]]:
    """Group `file_names` by each normalised stem that they could have had before an export."""
    groups = defaultdict(list)
    for name in file_names:
        for stem in {(normalised := _normalise_stem(name)), _EXPORT_PREFIX.sub("", normalised)}:
            groups[stem].append(name)
    return groups


def _normalise_stem(name: str) -> str:
    """Return the stem of `name` without export suffixes, URL escapes, case and punctuation."""
    stem = strip_extension(unquote(name).rpartition("/")[2]).casefold()
    return re.sub(r"[\W_]+", "-", _EXPORT_SUFFIX.sub("", stem)).strip("-")


def _match_single_file(
    images: Mapping[str, Path], all_images: Mapping[str, Path], file: Path
) -> Matches:
    """Match each image to the `file_name` that shares the most trailing path components with it."""
    annotations = read_label_studio(file) if is_label_studio(file) else read_coco(file)
    candidates = _group_by_original_stem(annotations)
    matched_images: dict[str, str] = {}
    errors = {}
    for name, image in all_images.items():
        full_name = f"{image.parents[name.count('/')].as_posix()}/{name}"
        ranking = sorted(
            (_count_common_components(full_name, listed), listed == name, listed)
            for listed in candidates[_normalise_stem(name)]
        )
        if not ranking:
            errors[name] = f"{image}: is not listed in {file}"
        elif len(ranking) > 1 and ranking[-1][:2] == ranking[-2][:2]:
            errors[name] = f"{image}: could be {ranking[-1][2]} or {ranking[-2][2]} in {file}"
        else:
            matched_images[name] = ranking[-1][2]
    first_matches: dict[str, str] = {}
    for name in images:
        if (listed := matched_images.get(name)) and first_matches.setdefault(listed, name) != name:
            other_image = images[first_matches[listed]]
            errors[name] = f"{images[name]} and {other_image} both match {listed} in {file}"
    raise_errors(errors[name] for name in images if name in errors)
    unmatched_names = sorted(annotations.keys() - matched_images.values())
    warnings = [f"{name} in {file.name}" for name in unmatched_names if annotations[name].shapes]
    return {name: annotations[matched_images[name]] for name in images}, warnings


def _count_common_components(first: str, second: str) -> tuple[int, bool]:
    """Count the equal trailing components without the extension; break ties by the extension."""
    stems = (strip_extension(name).split("/")[::-1] for name in (first, second))
    pairs = list(zip(*stems, strict=False))
    count = next((index for index, pair in enumerate(pairs) if pair[0] != pair[1]), len(pairs))
    return count, first.rpartition(".")[2] == second.rpartition(".")[2]
