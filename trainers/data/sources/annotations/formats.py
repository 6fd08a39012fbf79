"""Parsers of Pascal VOC and LabelMe files, and the helpers that all annotation parsers share."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml

from ....core.errors import InputError
from ..decoding import MAX_PIXELS
from .shapes import Annotation, Shape, compute_bounds

# pycocotools allocates memory in proportion to a polygon's perimeter.
_MAX_COORDINATE = 1e6
_PARSE_ERRORS = AttributeError, LookupError, OverflowError, SyntaxError, TypeError, ValueError


@contextmanager
def convert_parse_errors(path: Path, format_name: str) -> Iterator[None]:
    """Convert an error in reading or parsing `path` to an `InputError` that names the file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    except (*_PARSE_ERRORS, RecursionError, yaml.YAMLError) as error:
        cause = f"missing key {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path}: cannot be read as {format_name} ({cause})") from error


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Prefix the message of a parse error with the `location` of its record."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{location}: {error}") from error


def read_voc(path: Path) -> Annotation:
    with convert_parse_errors(path, "Pascal VOC"):
        root = ElementTree.fromstring(path.read_bytes())
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()
        if root.tag != "annotation":
            raise KeyError("annotation")
        shapes = []
        for number, element in enumerate(root.iter("object"), 1):
            name = _get_text(element, "name")
            # An object may have several boxes; those of its `part` children are not objects.
            if not (boxes := element.findall("bndbox")):
                raise ValueError(f"object {number} has no bndbox")
            for box in boxes:
                edges = [_get_text(box, tag) for tag in ("xmin", "ymin", "xmax", "ymax")]
                bounds = compute_bounds(parse_coordinates(edges))
                shapes.append(Shape(name, f"object {number}", bounds))
        size = parse_size(root.findtext("size/width"), root.findtext("size/height"))
        return Annotation("Pascal VOC", path, size, tuple(shapes))


def read_labelme(path: Path) -> Annotation:
    with convert_parse_errors(path, "LabelMe"):
        document = json.loads(path.read_bytes())
        shapes = []
        for number, record in enumerate(document["shapes"], 1):
            points = [tuple(parse_coordinates((x, y))) for x, y in record["points"]]
            coordinates = [value for point in points for value in point]
            if record.get("shape_type") == "circle":
                radius = math.dist(*points)
                coordinates = [value + sign * radius for sign in (-1, 1) for value in points[0]]
            name, outline = str(record["label"]), record | {"points": points}
            shapes.append(Shape(name, f"shape {number}", compute_bounds(coordinates), outline))
        size = parse_size(document.get("imageWidth"), document.get("imageHeight"))
        return Annotation("LabelMe", path, size, tuple(shapes))


def is_labelme(path: Path) -> bool:
    with convert_parse_errors(path, "JSON"):
        return "shapes" in json.loads(path.read_bytes())


def parse_coordinates(values: Any) -> list[float]:
    coordinates = [float(value) for value in values]
    for coordinate in coordinates:
        if not abs(coordinate) <= _MAX_COORDINATE:
            raise ValueError(f"coordinate {coordinate} is not between -1e6 and 1e6")
    return coordinates


def parse_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Parse a declared image size. Return `None` if a dimension is missing, zero or negative."""
    width, height = (float(str(value or "").strip() or 0) for value in (width, height))
    if not width * height <= MAX_PIXELS:
        raise ValueError(f"width {width:g} and height {height:g} are not a valid image size")
    return (int(width), int(height)) if min(width, height) >= 1 else None


def _get_text(element: ElementTree.Element, tag: str) -> str:
    if not (text := element.findtext(tag, "").strip()):
        raise KeyError(tag)
    return text
