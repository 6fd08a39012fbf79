"""The parser of COCO files."""

import json
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_masks

from .formats import convert_parse_errors, parse_coordinates, parse_size, prefix_errors
from .shapes import Annotation, Shape, compute_bounds


def read_coco(path: Path) -> dict[str, Annotation]:
    """Read the annotations of every image, keyed by its normalised `file_name`."""
    with convert_parse_errors(path, "COCO"):
        document = json.loads(path.read_bytes())
        class_names = _index_by_id(document["categories"], "name")
        file_names = _index_by_id(document["images"], "file_name")
        shapes = defaultdict(list)
        for index, record in enumerate(document["annotations"]):
            with prefix_errors(location := f"annotations[{index}]"):
                file_name = _resolve_id(record, "image_id", file_names)
                class_name = _resolve_id(record, "category_id", class_names)
                shapes[file_name].append(_parse_shape(record, class_name, location))
        annotations = {}
        for image in document["images"]:
            file_name = file_names[_normalise_id(image["id"])]
            size = parse_size(image.get("width"), image.get("height"))
            annotations[file_name] = Annotation("COCO", path, size, tuple(shapes[file_name]))
        return annotations


def encode_outline(outline: Any, height: int, width: int) -> Any:
    """Convert a `Shape.outline` to COCO's compressed run-length encoding."""
    if isinstance(outline, dict):
        if list(outline["size"]) != [height, width]:
            raise ValueError(f"a mask has size {outline['size']}, not {[height, width]}")
        is_compressed = isinstance(outline["counts"], str)
        return outline if is_compressed else coco_masks.frPyObjects(outline, height, width)
    # Fewer than three vertices enclose no area, and pycocotools would parse two as a box.
    polygons = [polygon for polygon in outline if len(polygon) >= 6] or [[0] * 6]
    return coco_masks.merge(coco_masks.frPyObjects(polygons, height, width))


def encode_coco_mask(mask: np.ndarray) -> dict[str, Any]:
    """Convert the boolean `mask` (H, W) to a compressed run-length encoding that JSON accepts."""
    encoded = coco_masks.encode(np.asfortranarray(mask, np.uint8))
    return {"size": list(mask.shape), "counts": encoded["counts"].decode()}


def _normalise_id(value: Any) -> str:
    """Return the same string for the ids `3`, `3.0` and `"3"`."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _index_by_id(records: list[dict[str, Any]], key: str) -> dict[str, str]:
    """Map each id to its record's `key`. Raise `ValueError` if one id has two values."""
    values: dict[str, str] = {}
    for record in records:
        record_id = _normalise_id(record["id"])
        value = unicodedata.normalize("NFC", str(record[key]).replace("\\", "/"))
        if values.setdefault(record_id, value) != value:
            raise ValueError(f"id {record_id} is used for both '{values[record_id]}' and '{value}'")
    return values


def _resolve_id(record: dict[str, Any], key: str, values: dict[str, str]) -> str:
    if (record_id := _normalise_id(record.get(key))) not in values:
        raise ValueError(f"{key} {record_id} matches no {key.removesuffix('_id')}")
    return values[record_id]


def _parse_shape(record: dict[str, Any], name: str, location: str) -> Shape:
    outline = record.get("segmentation") or []
    if not isinstance(outline, dict):
        outline = _parse_polygons(outline)
    x, y, width, height = parse_coordinates(record.get("bbox") or [0] * 4)
    if not (width or height) and isinstance(outline, dict):
        x, y, width, height = coco_masks.toBbox(encode_outline(outline, *outline["size"])).tolist()
    coordinates = [x, y, x + width, y + height]
    if not (width or height) and isinstance(outline, list):
        coordinates = [value for polygon in outline for value in polygon]
    is_crowd = _normalise_id(record.get("iscrowd") or 0).lower() not in ("0", "false")
    return Shape(name, location, compute_bounds(coordinates), outline, is_crowd=is_crowd)


def _parse_polygons(values: list) -> list[list[float]]:
    """Parse `[x, y, ...]`, `[[x, y], ...]`, or a list of either, as flat polygons."""
    if not isinstance(values, list):
        raise TypeError(f"segmentation {values!r} is not a list")
    if values and all(isinstance(value, list) for value in values):
        if any(len(value) != 2 or isinstance(value[0], list) for value in values):
            return [polygon for value in values for polygon in _parse_polygons(value)]
        values = [coordinate for point in values for coordinate in point]
    if len(values) % 2:
        raise ValueError(f"a polygon has an odd number of coordinates, {len(values)}")
    return [parse_coordinates(values)] if values else []
