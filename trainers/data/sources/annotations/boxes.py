"""Pixel ground truth from boxes: box centres are positives, pixels outside all boxes negatives."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ....core.errors import InputError
from ...classes import IGNORE, ClassSet
from ..labels import LabelMap, resolve_class_id
from .shapes import Annotation, Shape, assign_class_ids, normalise_name

_CENTRE_FRACTION = 0.7
"""The fraction of a box's width and height that counts as the box's class."""


class BoxMasks(NamedTuple):
    """Boolean masks (H, W). A pixel in neither `centres` nor `outside` is ignored."""

    centres: dict[int, np.ndarray]
    """One mask per class id. Masks may overlap, so the score of each class is independent."""
    outside: np.ndarray

    def to_label(self) -> np.ndarray:
        label = np.full(self.outside.shape, IGNORE, np.uint8)
        for class_id, centre in self.centres.items():
            label[centre] = class_id
        return label


def rasterise_boxes(annotation: Annotation, height: int, width: int) -> BoxMasks:
    masks = BoxMasks({}, np.ones((height, width), bool))
    for shape in annotation.shapes:
        masks.outside[compute_box_slices(shape, height, width)] = False
        if shape.class_id is not None:
            centre = masks.centres.setdefault(shape.class_id, np.zeros_like(masks.outside))
            centre[compute_box_slices(shape, height, width, _CENTRE_FRACTION)] = True
    return masks


def find_empty_boxes(annotation: Annotation, height: int, width: int) -> list[Shape]:
    """List the shapes whose centre contains no pixel of the image."""
    pixels = np.broadcast_to(True, (height, width))
    get_centre = partial(compute_box_slices, height=height, width=width, fraction=_CENTRE_FRACTION)
    return [shape for shape in annotation.shapes if not pixels[get_centre(shape)].size]


def find_unmapped_names(annotations: Iterable[Annotation], label_map: LabelMap) -> list[str]:
    """List the names of the boxes that have no class, unless `label_map` ignores them."""
    keys = set(map(normalise_name, label_map))
    counts = Counter(
        shape.name
        for annotation in annotations
        for shape in annotation.shapes
        if shape.class_id is None and not shape.is_crowd
        if keys.isdisjoint([normalise_name(shape.name), shape.yolo_index])
    )
    return [f"'{name}' ({count})" for name, count in counts.most_common()]


def compute_box_slices(
    shape: Shape, height: int, width: int, fraction: float = 1
) -> tuple[slice, ...]:
    """Compute the rows and columns whose pixel centres are in the central `fraction` of a box."""
    scale = (width, height) * 2 if shape.yolo_index else 1
    bounds = np.multiply(shape.bounds, scale).round(2).tolist()
    slices = []
    for low, high in (bounds[1::2], bounds[::2]):
        margin = (high - low) * (1 - fraction) / 2
        edges = (math.ceil(round(edge - 0.5, 6)) for edge in (low + margin, high - margin))
        slices.append(slice(*(max(0, edge) for edge in edges)))
    return tuple(slices)


def assign_box_classes(
    annotations: Mapping[str, Annotation], label_map: LabelMap, classes: ClassSet, location: Path
) -> tuple[dict[str, Annotation], str]:
    """Return `annotations` with each `class_id` set, and a description of the mapping.

    A non-empty `label_map` restricts scoring to its classes. A box that is named like a scored
    class needs no entry in `label_map`.
    """
    mapped_ids = {
        normalise_name(key): resolve_class_id(name, classes) for key, name in label_map.items()
    }
    scored_ids = set(mapped_ids.values()) - {IGNORE} or range(len(classes))
    ids = {normalise_name(classes.names[index]): index for index in scored_ids} | mapped_ids

    def get_class_id(shape: Shape) -> int | None:
        class_id = ids.get(normalise_name(shape.name), mapped_ids.get(shape.yolo_index, IGNORE))
        return None if class_id == IGNORE or shape.is_crowd else class_id

    def describe_class(shape: Shape) -> str:
        if shape.class_id is None:
            return f"'{shape.name}' ignored" + " as `iscrowd`" * shape.is_crowd
        return f"'{shape.name}' as {classes.names[shape.class_id]}"

    assigned = assign_class_ids(annotations, get_class_id)
    shapes = [shape for annotation in assigned.values() for shape in annotation.shapes]
    counts = Counter(map(describe_class, shapes)).most_common()
    summary = ", ".join(f"{count} {description}" for description, count in counts)
    if all(shape.class_id is None for shape in shapes):
        if not shapes:
            raise InputError(f"{location}: the images have no boxes")
        if all(shape.is_crowd for shape in shapes):
            raise InputError(f"{location}: every box has `iscrowd` set, and crowds are not scored")
        raise InputError(
            f"{location}: no box belongs to a class ({summary}); "
            "map names or indices to classes with `label_map`, like {truck: car}"
        )
    return assigned, f"{next(iter(assigned.values())).format} boxes: {summary}"
