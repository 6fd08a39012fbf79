"""The parser of YOLO label files and of their data set files."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from ....core.errors import InputError
from ....core.fetch import fetch_input
from .formats import convert_parse_errors, parse_coordinates, prefix_errors
from .shapes import Annotation, Shape, compute_bounds

NAME_LIST_FILES = "classes.txt", "obj.names", "classes.names", "_darknet.labels"
# Export tools round coordinates, and let a box extend past the image.
_MIN_COORDINATE, _MAX_COORDINATE = -0.5, 1.5
_EDGE_TOLERANCE, _MIDPOINT_TOLERANCE, _MIN_VALID_BOX_FRACTION = 0.05, 0.001, 0.9


class YoloSchema(NamedTuple):
    """The meaning of the columns of a split's label files."""

    names: dict[str, str]
    """Class names keyed by class index."""
    keypoint_columns: int | None
    """The number of keypoint columns after the box; `None` if rows can be polygons."""
    has_track_ids: bool


def read_yolo_schema(directory: Path, label_files: Iterable[Path]) -> YoloSchema:
    """Read the nearest name list and data set file, in `directory` or up to two levels above."""
    names: dict[str, str] = {}
    dataset: dict[str, Any] = {}
    keypoint_columns = None
    for parent in (directory, *directory.parents[:2]):
        fetch_input(parent, _is_schema_file, recursive=False)
        for path in filter(Path.is_file, (parent / name for name in NAME_LIST_FILES)):
            with convert_parse_errors(path, "a list of class names"):
                names = names or _index_names(path.read_text("utf-8-sig").splitlines())
        for path in _find_dataset_files(parent):
            with convert_parse_errors(path, "a YOLO data set"):
                dataset = (yaml.safe_load(path.read_bytes()) or {}) | dataset
                names = names or _index_names(dataset.get("names") or [])
                if "kpt_shape" in dataset or dataset.get("task") == "detect":
                    keypoint_columns = math.prod(map(int, dataset.get("kpt_shape") or [0]))
    rows = [row for path in label_files for row in _try_read_rows(path)]
    # A track id is an integer in the last column, where a polygon would have a fraction.
    has_track_ids = all(len(row) > 5 and row[-1].isdecimal() for row in rows) and (
        all(len(row) == 7 for row in rows) or any(float(row[-1]) > 1 for row in rows)
    )
    is_declared = keypoint_columns is not None or dataset.get("task") in ("segment", "obb")
    if not is_declared and _can_be_keypoints(rows, has_track_ids):
        raise InputError(
            f"{directory}: the YOLO rows could be boxes with keypoints, or polygons; declare "
            "`kpt_shape: [KEYPOINT_COUNT, 2 or 3]` or `task: segment` in data.yaml"
        )
    return YoloSchema(names, keypoint_columns, has_track_ids)


def read_yolo(path: Path, schema: YoloSchema) -> Annotation:
    shapes = []
    with convert_parse_errors(path, "YOLO"):
        for number, row in _read_rows(path):
            with prefix_errors(location := f"line {number}"):
                shapes.append(_parse_row(row, location, schema))
    return Annotation("YOLO", path, None, tuple(shapes))


def has_yolo_rows(path: Path) -> bool:
    return any(len(row) >= 5 and row[0][0].isdecimal() for row in _try_read_rows(path))


def _can_be_keypoints(rows: list[list[str]], has_track_ids: bool) -> bool:
    """Test whether the rows that are longer than a box have one length and start with a box."""
    try:
        values = np.array([row[1:] for row in rows if len(row) - has_track_ids > 6], float)
        points = values[:, : min(8, values.shape[1] // 2 * 2)].reshape(len(values), -1, 2)
    except IndexError, ValueError:
        # There are no such rows, their lengths differ, or `read_yolo` reports an invalid number.
        return False
    is_box = (abs(points[:, 0] - 0.5) + points[:, 1] / 2 <= 0.5 + _EDGE_TOLERANCE).all(1)
    if points.shape[1] == 4:
        # The corners of an oriented box form a parallelogram, whose diagonals share their midpoint.
        is_box &= (abs(points[:, ::2].mean(1) - points[:, 1::2].mean(1)) > _MIDPOINT_TOLERANCE).any(
            1
        )
    return bool(is_box.mean() >= _MIN_VALID_BOX_FRACTION)


def _parse_row(row: list[str], location: str, schema: YoloSchema) -> Shape:
    """Parse a class index, a box or polygon, and optional keypoints, confidence and track id."""
    class_index, *values = parse_coordinates(row)
    if class_index < 0 or not class_index.is_integer() or len(values) < 4:
        raise ValueError("expected a class index and at least 4 coordinates")
    if schema.keypoint_columns is None:
        coordinate_count = (len(values) - schema.has_track_ids) // 2 * 2
    elif len(values) == 4 or 0 <= len(values) - 4 - schema.keypoint_columns <= 2:
        coordinate_count = 4
    else:
        expected_count = 5 + schema.keypoint_columns
        raise ValueError(f"{len(row)} columns, but the data set file implies {expected_count}")
    coordinates = values[:coordinate_count]
    if not all(_MIN_COORDINATE <= value <= _MAX_COORDINATE for value in coordinates):
        raise ValueError(
            "coordinates must be fractions of the image size, from 0 to 1; "
            "keypoints require `kpt_shape` in data.yaml"
        )
    if coordinate_count == 4:
        x, y, width, height = coordinates
        coordinates = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    key = str(int(class_index))
    return Shape(schema.names.get(key, key), location, compute_bounds(coordinates), yolo_index=key)


def _is_schema_file(path: Path) -> bool:
    return path.name in NAME_LIST_FILES or path.match("*.y*ml")


def _find_dataset_files(directory: Path) -> Iterator[Path]:
    """Yield `data*.yaml`, then any other YAML file that declares keypoints."""
    yield from sorted(directory.glob("data*.y*ml"))
    for path in sorted(directory.glob("[!.]*.y*ml")):
        with suppress(OSError):
            if b"kpt_shape" in path.read_bytes():
                yield path


def _index_names(names: Any) -> dict[str, str]:
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    return {str(index): str(name).strip() for index, name in pairs}


def _read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """Read the line number and the columns of each line that is not blank or a comment."""
    lines = path.read_text("utf-8-sig").splitlines()
    rows = enumerate((line.partition("#")[0].split() for line in lines), 1)
    return [(number, row) for number, row in rows if row]


def _try_read_rows(path: Path) -> list[list[str]]:
    # `read_yolo` reports an invalid file.
    with suppress(OSError, ValueError):
        return [row for _, row in _read_rows(path)]
    return []
