"""Listing of the frames of a public data set below its root directory."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from ...core.errors import InputError, raise_errors
from ...core.fetch import fetch_input
from .directories import strip_extension, walk_images
from .entry import Entry
from .layouts import LAYOUTS, FilePattern, Layout

# Each archive that is extracted separately adds a directory level.
_NESTING_GLOBS = "", "*/", "*/*/"
GOPRO_FRAME = re.compile(r"G\w{3}(\d{4})_frame_\d{6}")
"""The frame names of ACDC and Dark Zurich. Group 1 is the recording number."""


def list_public_entries(
    dataset: str, root: Path, split: str, condition: str | None, labels: bool, references: bool
) -> list[Entry]:
    """List the entries sorted by file name, so that a rearranged copy gives the same run."""
    layout = LAYOUTS[dataset]
    if not root.is_dir():
        raise InputError(f"{root}: no such directory")
    if labels and split not in layout.labelled_splits:
        raise InputError(f"{dataset}: split '{split}' has no public labels")
    conditions = (condition,) if condition else layout.default_conditions
    subsets = [_Subset(layout, root, split, name) for name in conditions]
    entries = [entry for subset in subsets for entry in subset.list_entries(labels, references)]
    return sorted(entries, key=lambda entry: entry.name)


def find_dataset_root(dataset: str, parent: Path) -> Path:
    """Find the child of `parent` that is named after `dataset`, ignoring case and separators."""
    fetch_input(parent, lambda file: False, recursive=False)
    directory_names = LAYOUTS[dataset].directory_names
    names = {_normalise_name(name) for name in (dataset, *directory_names)}
    matches = (child for child in sorted(parent.glob("*")) if _normalise_name(child.name) in names)
    return next(matches, parent / directory_names[0])


def _normalise_name(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).casefold()


@dataclass(frozen=True)
class _Subset:
    """One condition of one split."""

    layout: Layout
    root: Path
    split: str
    condition: str

    def list_entries(self, with_labels: bool, with_references: bool) -> list[Entry]:
        images = self._find_images()
        labels = self._find_labels(images) if with_labels else {}
        references = self._find_references(images) if with_references else {}
        entries = []
        for frame, image in images.items():
            label, pattern = labels.get(frame, (None, self.layout.images[0]))
            entries.append(Entry(image.name, image, label, pattern.encoding, references.get(frame)))
        return entries

    def _find_images(self) -> dict[str, Path]:
        images = next(filter(None, map(self._find_files, self.layout.images)), None)
        if not images:
            raise self._make_missing_error(self.layout.images[0])
        if not self.layout.split_list:
            return images
        if not (list_file := self._find_path(self.layout.split_list)):
            raise InputError(f"{self.root}: no {self._format_path(self.layout.split_list)}")
        lines = list_file.read_text("utf-8-sig", "replace").split()
        frames = [strip_extension(PureWindowsPath(line).name) for line in lines]
        message = f"listed in {list_file}, but has no image"
        raise_errors(f"{frame}: {message}" for frame in frames if frame not in images)
        return {frame: images[frame] for frame in frames}

    def _find_labels(self, images: dict[str, Path]) -> dict[str, tuple[Path, FilePattern]]:
        labels: dict[str, tuple[Path, FilePattern]] = {}
        for pattern in self.layout.labels:
            if not images.keys() <= labels.keys():
                for frame, path in self._find_files(pattern).items():
                    labels.setdefault(frame, (path, pattern))
        if not labels:
            raise self._make_missing_error(self.layout.labels[0])
        self._require_frames(images, labels, "label")
        return labels

    def _find_references(self, images: dict[str, Path]) -> dict[str, Path]:
        if not self.layout.references:
            raise InputError("this data set has no clear-weather reference images")
        if not (references := self._find_files(self.layout.references)):
            raise self._make_missing_error(self.layout.references)
        if self.layout.reference_pairs:
            pairs = self._read_reference_pairs(self.layout.reference_pairs)
            references = {frame: references[name] for frame, name in pairs if name in references}
        self._require_frames(images, references, "reference image")
        return references

    def _require_frames(self, images: dict[str, Path], files: dict, file_type: str) -> None:
        message = f"has no {file_type} below {self.root}"
        raise_errors(f"{frame}: {message}" for frame in images if frame not in files)

    def _read_reference_pairs(self, template: str) -> list[tuple[str, str]]:
        if not (directory := self._find_path(template)):
            pattern = f"{self._format_path(template)}/*.csv"
            raise InputError(f"{self.root}: no {pattern} to pair the references")
        texts = (path.read_text("utf-8", "replace") for path in directory.rglob("[!.]*.csv"))
        rows = csv.reader(line for text in texts for line in text.split())
        frames = ([match[0] for match in map(GOPRO_FRAME.search, row) if match] for row in rows)
        return [(row[0], row[1]) for row in frames if len(row) == 2]

    def _find_files(self, pattern: FilePattern) -> dict[str, Path]:
        """Find the files that match `pattern`, keyed by frame name."""
        directory = self._find_path(pattern.directory)
        is_mixed = bool(self.layout.recordings) and "{condition}" not in pattern.directory
        files = {}
        for name, path in (walk_images(directory) if directory else {}).items():
            stem = strip_extension(name.rpartition("/")[2])
            if stem.endswith(pattern.suffix) and (not is_mixed or self._has_condition(name)):
                files[stem.removesuffix(pattern.suffix)] = path
        return files

    def _has_condition(self, name: str) -> bool:
        match = "/" not in name and GOPRO_FRAME.match(name)
        return bool(match and match[1] in self.layout.recordings[self.condition])

    def _find_path(self, template: str) -> Path | None:
        depth = len(self.root.parts)
        for nesting in _NESTING_GLOBS:
            matches = sorted(self.root.glob(nesting + self._format_path(template)))
            paths = [path for path in matches if "__MACOSX" not in path.parts[depth:]]
            if len(paths) > 1:
                raise InputError(f"{self.root}: has both {paths[0]} and {paths[1]}; choose one")
            if paths:
                return paths[0]
        return None

    def _format_path(self, template: str) -> str:
        split = self.layout.split_directories.get(self.split, self.split)
        return template.format(split=split, condition=self.condition).rstrip("/")

    def _make_missing_error(self, pattern: FilePattern) -> InputError:
        directory = self._format_path(pattern.directory)
        return InputError(f"{self.root}: no {directory}/**/*{pattern.suffix}.png")
