"""Rasterisation of COCO, LabelMe and Label Studio shapes to class ids."""

import base64
import io
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import cast

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as coco_masks

from ....core.errors import InputError, raise_errors
from ...classes import IGNORE, ClassSet
from ..labels import LabelMap, resolve_class_id
from .boxes import compute_box_slices
from .coco import encode_outline
from .formats import convert_parse_errors
from .shapes import Annotation, Shape, assign_class_ids, normalise_name

_BACKGROUND_NAMES = "background", "_background_"
# The values that LabelMe's mask export uses.
_LINE_WIDTH, _POINT_RADIUS = 10, 5


def assign_polygon_classes(
    annotations: Mapping[str, Annotation], label_map: LabelMap, classes: ClassSet, location: Path
) -> tuple[dict[str, Annotation], str]:
    """Return `annotations` with each `class_id` set, and a description of the mapping."""
    format_name = next(iter(annotations.values())).format
    shapes = [shape for annotation in annotations.values() for shape in annotation.shapes]
    has_only_boxes = shapes and not any(shape.outline for shape in shapes)
    if format_name in ("Pascal VOC", "YOLO") or has_only_boxes:
        raise InputError(
            f"{location}: these {format_name} annotations are boxes, not polygons; "
            "use them as `boxes` in a `val`"
        )
    ids = {"__ignore__": IGNORE, "ignore": IGNORE}
    ids |= {normalise_name(name): class_id for class_id, name in enumerate(classes.names)}
    ids |= {normalise_name(key): resolve_class_id(name, classes) for key, name in label_map.items()}
    background = next((ids[name] for name in _BACKGROUND_NAMES if name in ids), IGNORE)
    ids = dict.fromkeys(_BACKGROUND_NAMES, background) | ids
    errors = {
        shape.name: f"{annotation.file}: '{shape.name}' is not a class; "
        "map it to a class or to `ignore` in `label_map`"
        for annotation in annotations.values()
        for shape in annotation.shapes
        if normalise_name(shape.name) not in ids
    }
    raise_errors(errors.values())
    assigned = assign_class_ids(
        annotations, lambda shape: ids[normalise_name(shape.name)], background
    )
    counts = Counter(shape.name for shape in shapes).most_common()
    summary = ", ".join(f"{count} {name}" for name, count in counts)
    background_name = "ignored" if background == IGNORE else classes.names[background]
    return assigned, f"{format_name} polygons: {summary}; uncovered pixels are {background_name}"


def rasterise_polygons(annotation: Annotation, height: int, width: int) -> np.ndarray:
    """Rasterise the shapes of `annotation` to (H, W) uint8 class ids."""
    assert annotation.file
    label = np.full((height, width), annotation.background, np.uint8)
    with convert_parse_errors(annotation.file, annotation.format):
        if annotation.format == "LabelMe":
            for shape in annotation.shapes:
                label[_draw_labelme_shape(shape, height, width)] = cast(int, shape.class_id)
            return label
        for shape in annotation.shapes:
            if not shape.outline:
                # The box contains an object with an unknown outline, so it is not background.
                label[compute_box_slices(shape, height, width)] = IGNORE
        masks = [encode_outline(shape.outline, height, width) for shape in annotation.shapes]
        # COCO has no depth order. Large regions are drawn first, so that they hide no objects.
        for index in np.argsort([-int(coco_masks.area(mask)) for mask in masks], stable=True):
            label[coco_masks.decode(masks[index]).astype(bool)] = annotation.shapes[index].class_id
    return label


def find_empty_polygons(annotation: Annotation, height: int, width: int) -> list[Shape]:
    """List the shapes that cover no pixel of the image."""

    def is_empty(shape: Shape) -> bool:
        if annotation.format != "LabelMe":
            return not coco_masks.area(encode_outline(shape.outline, height, width))
        left, top, right, bottom = shape.bounds
        is_inside = min(left, top) >= 0 and right < width and bottom < height
        # A polygon inside the image covers at least its vertices, so it need not be drawn.
        if is_inside and len(shape.outline["points"]) > 2:
            return False
        return not _draw_labelme_shape(shape, height, width).any()

    assert annotation.file
    with convert_parse_errors(annotation.file, annotation.format):
        return list(filter(is_empty, annotation.shapes))


def _draw_labelme_shape(shape: Shape, height: int, width: int) -> np.ndarray:
    mask = Image.new("1", (width, height))
    draw, points = ImageDraw.Draw(mask), shape.outline["points"]
    match shape.outline.get("shape_type") or "polygon":
        case _ if not points:
            pass
        case "polygon" | "oriented_rectangle":
            if len(points) > 1:
                draw.polygon(points, fill=1, outline=1)
        case "rectangle":
            draw.rectangle(shape.bounds, fill=1, outline=1)
        case "circle":
            draw.ellipse(shape.bounds, fill=1, outline=1)
        case "line" | "linestrip":
            draw.line(points, fill=1, width=_LINE_WIDTH)
        case "point":
            draw.circle(points[0], _POINT_RADIUS, fill=1, outline=1)
        case "mask":
            patch = Image.open(io.BytesIO(base64.b64decode(shape.outline["mask"])))
            corner = int(shape.bounds[0]), int(shape.bounds[1])
            mask.paste(Image.fromarray(np.asarray(patch) > 0), corner)
        case shape_type:
            raise ValueError(f"{shape.location}: unknown shape_type '{shape_type}'")
    return np.asarray(mask)
