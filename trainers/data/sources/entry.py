"""The files and decoding parameters of one frame."""

from dataclasses import dataclass
from pathlib import Path

from .annotations.shapes import Annotation
from .labels import TRAIN_IDS, LabelEncoding
from .video import VideoPosition


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    image: Path | None = None
    """`None` for a generated scene, which is seeded by `name`."""
    label: Path | None = None
    encoding: LabelEncoding = TRAIN_IDS
    reference: Path | None = None
    """A clear-weather image of the same location."""
    boxes: Annotation | None = None
    polygons: Annotation | None = None
    """The frame's shapes, if `label` is an annotation file instead of a mask."""
    video_position: VideoPosition | None = None
    """The frame's position, if `image` is a video."""
    part_index: int = 0
    """The index in a list of `images`. Each item has its own label encoding."""

    @property
    def files(self) -> list[Path]:
        box_file = self.boxes.file if self.boxes else None
        return [path for path in (self.image, self.label, self.reference, box_file) if path]

    @property
    def decoding_key(self) -> tuple[object, ...]:
        """The values that determine the frame, besides file contents and split settings."""
        annotation = self.boxes or self.polygons
        class_ids = annotation and [annotation.background, *(s.class_id for s in annotation.shapes)]
        position = self.video_position and self.video_position.cache_key
        return self.name, hash(self.encoding), class_ids, position
