"""The format-independent representation of one image's annotations."""

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

Bounds = tuple[float, float, float, float]
"""Left, top, right and bottom: in pixels, or for YOLO as fractions of the image size."""


class Shape(NamedTuple):
    name: str
    location: str
    """The shape's position in its file, such as `line 3`, for messages."""
    bounds: Bounds
    outline: Any = None
    """COCO's polygons or run-length encoding, or LabelMe's shape object."""
    yolo_index: str = ""
    """The class index from which YOLO's `name` was looked up."""
    is_crowd: bool = False
    class_id: int | None = None
    """Set by `assign_box_classes` or `assign_polygon_classes`."""


class Annotation(NamedTuple):
    format: Literal["Pascal VOC", "YOLO", "COCO", "LabelMe", "Label Studio"]
    file: Path | None
    """`None` for an image without objects, for which YOLO has no file."""
    size: tuple[int, int] | None
    """The image's width and height, if the file declares them."""
    shapes: tuple[Shape, ...]
    background: int | None = None
    """The class id of the pixels outside all polygons."""


def assign_class_ids(
    annotations: Mapping[str, Annotation],
    get_class_id: Callable[[Shape], int | None],
    background: int | None = None,
) -> dict[str, Annotation]:
    assigned = {}
    for name, annotation in annotations.items():
        shapes = (shape._replace(class_id=get_class_id(shape)) for shape in annotation.shapes)
        assigned[name] = annotation._replace(shapes=tuple(shapes), background=background)
    return assigned


def normalise_name(name: str) -> str:
    """Return the form in which shape names are compared with class names."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def compute_bounds(coordinates: Sequence[float]) -> Bounds:
    """Compute the bounding box of `coordinates` (x, y, x, y, ...); zero if there are none."""
    xs, ys = coordinates[::2] or [0], coordinates[1::2] or [0]
    return min(xs), min(ys), max(xs), max(ys)
