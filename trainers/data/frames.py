"""Random access to the decoded and scaled frames of one split."""

import hashlib
from collections.abc import Sized
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..core.errors import InputError
from ..core.fingerprints import compute_file_digest
from ..core.seeding import make_rng
from ..core.settings import compute_digest
from .cache import ArrayCache, Arrays
from .classes import IGNORE, ClassSet
from .cropping import CropWindow, crop_array, sample_corner
from .sources.annotations.boxes import rasterise_boxes
from .sources.annotations.polygons import rasterise_polygons
from .sources.decoding import read_image, scale_to_width
from .sources.directories import strip_extension
from .sources.domains import Role, WeatherName
from .sources.entry import Entry
from .sources.labels import read_label
from .sources.media_files import describe_skipped_files
from .sources.video import read_frame
from .synthetic.scenes import draw_scene, select_scene_classes
from .synthetic.weather import render_weather

_DEFAULT_SCENE_WIDTH = 192
_THUMBNAIL_SIZE = 16, 16
_PAD_VALUE = 114


class Frame(NamedTuple):
    image: np.ndarray
    """(H, W, 3) uint8."""
    label: np.ndarray | None = None
    reference: np.ndarray | None = None


@dataclass(frozen=True)
class Frames:
    entries: list[Entry]
    role: Role
    classes: ClassSet
    width: int | None
    weather: WeatherName | None
    cache: ArrayCache
    file_digests: dict[Path, str] = field(default_factory=dict, repr=False)
    """The digest of each file at first access, to detect an edit during the run."""
    format_notes: list[str] = field(default_factory=list)
    """Descriptions of the detected file formats, for `squall check`."""
    skipped_files: dict[str, list[str]] = field(default_factory=dict, repr=False)
    """The names of the unused files, annotations and streams, keyed by the reason."""
    white_levels: tuple[int, ...] = ()
    """The argument of `read_image`; empty if no image has more than 8 bits per channel."""

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Frame:
        """Return frame `index`. A cached frame is memory-mapped, so a crop reads only its rows."""
        arrays = self.load_arrays(self.entries[index])
        return Frame(arrays["image"], arrays.get("label"), arrays.get("reference"))

    def sample_crop(
        self, index: int, size: tuple[int, int], class_id: int | None, rng: np.random.Generator
    ) -> tuple[list[np.ndarray], CropWindow]:
        """Return a random crop of the label, the image and any reference, and its window."""
        image, label, reference = self[index]
        corner = sample_corner(image.shape, label, size, class_id, rng)
        direction = int(rng.choice((1, -1)))
        label = np.broadcast_to(np.uint8(0), image.shape[:2]) if label is None else label
        layers = (label, IGNORE), (image, _PAD_VALUE), (reference, _PAD_VALUE)
        crops = (crop_array(x, corner, size, fill) for x, fill in layers if x is not None)
        return [crop[:, ::direction] for crop in crops], (*corner, direction)

    def get_label_size(self, index: int) -> tuple[int, ...]:
        """Return the size of the label map that the windows of `sample_crop` refer to."""
        return self[index].image.shape[:2]

    @property
    def has_boxes(self) -> bool:
        """Whether the ground truth is boxes. `Frame.label` then marks only the box centres."""
        return any(entry.boxes for entry in self.entries[:1])

    @property
    def skipped_file_warnings(self) -> list[str]:
        return describe_skipped_files(self.skipped_files)

    @cached_property
    def settings_digest(self) -> str:
        white_levels = self.white_levels or [None]
        return compute_digest(self.role, self.classes, self.width, self.weather, *white_levels)

    def load_arrays(self, entry: Entry, original: Image.Image | None = None) -> Arrays:
        """Return the arrays of `entry`, with `checksums` and a `thumbnail` before weather.

        Pass the full-size image as `original` if it is already decoded.
        """
        key = compute_digest(self._get_entry_key(entry), self.settings_digest)
        return self.cache.fetch_arrays(key, lambda: self._compute_arrays(entry, original))

    def get_fingerprint(self) -> str:
        """Return a digest of the frames that does not depend on the location of their files."""
        return self._fingerprint

    def get_file_digest(self, path: Path) -> str:
        digests = self.file_digests
        return digests.get(path) or digests.setdefault(path, compute_file_digest(path))

    @cached_property
    def _fingerprint(self) -> str:
        return compute_digest(list(map(self._get_entry_key, self.entries)), self.settings_digest)

    def _get_entry_key(self, entry: Entry) -> tuple[object, ...]:
        return entry.decoding_key, [self.get_file_digest(path) for path in entry.files]

    def _compute_arrays(self, entry: Entry, original: Image.Image | None) -> Arrays:
        depth = lamps = reference = None
        if entry.image:
            original = original or self._read_original(entry, entry.image)
            image, label, reference = self._read_frame(entry, original)
        else:
            width = self.width or _DEFAULT_SCENE_WIDTH
            image, label, depth, lamps = draw_scene(make_rng(entry.name), width)
            label = select_scene_classes(label, self.classes.names)
            original = Image.fromarray(image)
        arrays = {"image": image, **_compute_frame_hashes(original, image)}
        if self.weather:
            # The seed is the frame name, so that all runs render the same weather.
            rng = make_rng(self.weather, strip_extension(entry.name))
            arrays["image"] = render_weather(self.weather, image, rng, depth, lamps)
        if self.role == "paired":
            arrays["reference"] = image if reference is None else reference
        elif self.role != "unlabelled" and label is not None:
            arrays["label"] = label
        return arrays

    def _read_original(self, entry: Entry, image_path: Path) -> Image.Image:
        for path in entry.files:
            if compute_file_digest(path) != self.get_file_digest(path):
                raise InputError(f"{path}: the file was modified during the run")
        if entry.video_position:
            return read_frame(image_path, entry.video_position)
        return read_image(image_path, self.white_levels)

    def _read_frame(self, entry: Entry, original: Image.Image) -> Frame:
        try:
            image = scale_to_width(original, self.width)
        except InputError as error:
            raise InputError(f"{entry.image}: {error}") from error
        if entry.reference:
            reference = read_image(entry.reference, self.white_levels)
            reference = reference.resize(image.size, Image.Resampling.BILINEAR)
            return Frame(np.asarray(image), reference=np.asarray(reference))
        label = _read_ground_truth(entry, original.size, self.classes)
        if label is not None and self.role == "labelled":
            label = np.asarray(Image.fromarray(label).resize(image.size, Image.Resampling.NEAREST))
        return Frame(np.asarray(image), label)


def _read_ground_truth(entry: Entry, size: tuple[int, int], classes: ClassSet) -> np.ndarray | None:
    def validate_size(file: Path | None, label_size: tuple[int, ...] | None) -> None:
        if label_size and label_size != size and not entry.encoding.any_size:
            raise InputError(
                f"{file}: the label is {label_size[0]}×{label_size[1]}, "
                f"but {entry.image} is {size[0]}×{size[1]}"
            )

    if annotation := entry.boxes or entry.polygons:
        validate_size(annotation.file, annotation.size)
        if entry.boxes:
            return rasterise_boxes(annotation, *size[::-1]).to_label()
        return rasterise_polygons(annotation, *size[::-1])
    if entry.label is None:
        return None
    label = read_label(entry.label, classes, entry.encoding)
    validate_size(entry.label, label.shape[::-1])
    return label


def _compute_frame_hashes(original: Image.Image, scaled: np.ndarray) -> Arrays:
    """Compute the checksums (scaled, full size) and the thumbnail that identify duplicates."""
    buffers = [scaled.tobytes(), *([original.tobytes()] * (original.width != scaled.shape[1]))]
    checksums = [int.from_bytes(hashlib.sha256(buffer).digest()[:7]) for buffer in buffers]
    grey = Image.fromarray(scaled).convert("L")
    thumbnail = np.asarray(grey.resize(_THUMBNAIL_SIZE, Image.Resampling.BILINEAR))
    return {"checksums": np.array([checksums[0], checksums[-1]]), "thumbnail": thumbnail}


def select_evenly_spaced(frames: Sized, count: int) -> np.ndarray:
    """Return at most `count` evenly spaced indices of `frames`, from the first to the last."""
    return np.unique(np.linspace(0, len(frames) - 1, count, dtype=int))
