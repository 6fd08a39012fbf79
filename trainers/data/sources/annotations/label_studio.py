"""The parser of Label Studio's JSON export, and the run-length encoding of its brush masks.

An encoded mask is a big-endian bit stream of RGBA bytes. The header has the byte count (32 bits),
the word size minus 1 (5 bits), and four widths of a length field minus 1 (4 bits each). Each block
has a repeat flag (1 bit), the index of a width (2 bits), the length minus 1, and then one word if
the flag is set, or else `length` words.
"""

import json
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_masks

from ..directories import is_image
from .coco import encode_coco_mask
from .formats import convert_parse_errors, parse_coordinates, parse_size, prefix_errors
from .shapes import Annotation, Shape, compute_bounds

_CHANNEL_COUNT, _WORD_BITS, _LENGTH_BITS = 4, 8, (3, 4, 8, 16)


def is_label_studio(path: Path) -> bool:
    """Return whether the JSON file at `path` contains a list, in any Unicode encoding."""
    with convert_parse_errors(path, "JSON"), path.open("rb") as file:
        return file.read(256).lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n").startswith(b"[")


def read_label_studio(path: Path) -> dict[str, Annotation]:
    """Read the latest submitted annotation of each task, by image name. Predictions are skipped."""
    annotations = {}
    with convert_parse_errors(path, "Label Studio's JSON export"):
        for number, task in enumerate(json.loads(path.read_bytes()), 1):
            with prefix_errors(location := f"task {task.get('id', number)}"):
                name = _get_image_name(task["data"])
                if submitted := [x for x in task.get("annotations", ()) if _is_submitted(x)]:
                    if name in annotations:
                        raise ValueError(f"an earlier task also annotates {name}")
                    latest = max(submitted[::-1], key=lambda x: x.get("updated_at") or "")
                    annotations[name] = _parse_results(latest["result"], path, location)
        if not annotations:
            raise ValueError("no task has a submitted annotation")
    return annotations


def encode_brush_mask(mask: np.ndarray) -> list[int]:
    """Encode the boolean `mask` (H, W), with 255 in all four channels of a covered pixel."""
    values, max_length = mask.ravel(), 2 ** _LENGTH_BITS[-1]
    starts = np.flatnonzero(np.diff(values, prepend=~values[0]))
    fields = [f"{_CHANNEL_COUNT * values.size:032b}{_WORD_BITS - 1:05b}"]
    fields += [f"{width - 1:04b}" for width in _LENGTH_BITS]
    for start, pixel_count in zip(starts, np.diff(starts, append=values.size), strict=True):
        for remaining in range(_CHANNEL_COUNT * pixel_count, 0, -max_length):
            length = min(remaining, max_length)
            index, width = next(pair for pair in enumerate(_LENGTH_BITS) if length <= 2 ** pair[1])
            fields.append(f"1{index:02b}{length - 1:0{width}b}{255 * int(values[start]):08b}")
    return np.packbits(np.frombuffer("".join(fields).encode(), np.uint8) - ord("0")).tolist()


def decode_brush_mask(encoded: list[int], height: int, width: int) -> np.ndarray:
    """Return the pixels (H, W) whose alpha exceeds half the maximum; brush edges are smoothed."""
    bits, position = "".join(f"{byte:08b}" for byte in bytes(list(encoded))), 0

    def read_bits(bit_count: int) -> int:
        nonlocal position
        if (position := position + bit_count) > len(bits):
            raise ValueError("`rle` is truncated")
        return int(bits[position - bit_count : position], 2)

    byte_count, word_bits = read_bits(32), read_bits(5) + 1
    if byte_count != _CHANNEL_COUNT * height * width or word_bits != _WORD_BITS:
        raise ValueError(f"`rle` is not an RGBA image of size {width}×{height}")
    length_bits, data = [read_bits(4) + 1 for _ in _LENGTH_BITS], bytearray()
    while len(data) < byte_count:
        is_repeated, length = read_bits(1), read_bits(length_bits[read_bits(2)]) + 1
        word_count, repeat_count = (1, length) if is_repeated else (length, 1)
        data += read_bits(word_bits * word_count).to_bytes(word_count) * repeat_count
    alpha = np.frombuffer(data, np.uint8, byte_count).reshape(height, width, -1)[..., -1]
    return alpha > alpha.max() // 2


def _is_submitted(annotation: dict[str, Any]) -> bool:
    return not (annotation.get("was_cancelled") or annotation.get("skipped"))


def _get_image_name(data: dict[str, Any]) -> str:
    """Return the first value of `data` that names an image: a path, a URL or a local-files URL."""
    for value in data.values():
        if is_image(name := str(value).rpartition("?d=")[2].partition("?")[0]):
            return unicodedata.normalize("NFC", name.replace("\\", "/"))
    raise ValueError("no value of `data` is the name of an image")


def _parse_results(results: list[dict[str, Any]], path: Path, location: str) -> Annotation:
    # Choices, notes and relations are not regions, and have no image size.
    regions = [result for result in results if "original_width" in result]
    shapes, size = [], None
    for number, region in enumerate(regions, 1):
        if not (size := parse_size(region["original_width"], region["original_height"])):
            raise ValueError(f"region {number} has no image size")
        shapes += _parse_region(region, *size, f"{location} region {number}")
    return Annotation("Label Studio", path, size, tuple(shapes))


def _parse_region(region: dict[str, Any], width: int, height: int, location: str) -> list[Shape]:
    """Return a shape with a COCO outline, or none for the entry of a per-region attribute."""
    region_type, value = region["type"], region["value"]
    if region_type in ("choices", "textarea", "number", "rating", "taxonomy"):
        return []
    if region_type not in ("brushlabels", "polygonlabels"):
        raise ValueError(f"type '{region_type}' is not supported; use BrushLabels or PolygonLabels")
    if len(names := value[region_type]) != 1:
        raise ValueError(f"a region has {len(names)} labels instead of 1")
    outline: Any
    if region_type == "brushlabels":
        mask = decode_brush_mask(value["rle"], height, width)
        outline = encode_coco_mask(mask)
        left, top, box_width, box_height = coco_masks.toBbox(outline).tolist()
        coordinates = [left, top, left + box_width, top + box_height]
    else:
        percentages = np.reshape(np.array(value["points"], float), (-1, 2))
        coordinates = parse_coordinates((percentages * (width, height) / 100).ravel())
        outline = [coordinates]
    return [Shape(str(names[0]), location, compute_bounds(coordinates), outline)]
