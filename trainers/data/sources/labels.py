"""Decoding of mask files to class ids."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from ...core.errors import InputError, make_unknown_name_error
from ..classes import CLASS_SETS, IGNORE, ClassSet, Colour
from .decoding import has_16_bit_colour, open_image, open_image_header, read_high_depth_pixels

_MAX_LISTED_VALUES = 6
_UNKNOWN = -1

LabelMap = Mapping[str, str | None]


@dataclass(frozen=True)
class LabelEncoding:
    """The mapping from mask values or colours to class ids. The default is the identity."""

    ids: tuple[tuple[int, int], ...] = ()
    colours: tuple[tuple[Colour, int], ...] = ()
    any_size: bool = False
    """Whether a mask may differ in size from its image."""
    by_palette: bool = False
    """Whether the values of a palette image are its grey levels instead of its indices."""


def _make_id_encoding(values: tuple[int, ...], max_value: int) -> LabelEncoding:
    """Map each of `values` to its index, and every other value up to `max_value` to `IGNORE`."""
    ids = dict.fromkeys(range(max_value + 1), IGNORE)
    return LabelEncoding(tuple((ids | {value: i for i, value in enumerate(values)}).items()))


TRAIN_IDS = LabelEncoding()
CITYSCAPES_IDS = _make_id_encoding(
    (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33), 34
)
SYNTHIA_IDS = _make_id_encoding(
    (3, 4, 2, 21, 5, 7, 15, 9, 6, 16, 1, 10, 17, 8, 18, 19, 20, 12, 11), 22
)


def parse_label_map(label_map: str | LabelMap, classes: ClassSet) -> LabelEncoding:
    """Parse an encoding name, or a mapping from values, `r,g,b` or `#rrggbb` to class names."""
    if isinstance(label_map, str):
        encodings = {
            "cityscapes-ids": CITYSCAPES_IDS,
            "synthia-ids": SYNTHIA_IDS,
            "class-ids": TRAIN_IDS,
            "reduce-labels": _make_id_encoding(tuple(range(1, len(classes) + 1)), 0),
        }
        if label_map not in encodings:
            raise make_unknown_name_error("label map", label_map, encodings)
        if label_map in ("cityscapes-ids", "synthia-ids") and not classes.is_cityscapes:
            raise InputError(f"label_map: '{label_map}' requires `classes: cityscapes`")
        return encodings[label_map]
    ids, colours = [], []
    for key, name in label_map.items():
        if key.isdecimal() and int(key) < 2**16:
            ids.append((int(key), resolve_class_id(name, classes)))
        else:
            colours.append((_parse_colour(key), resolve_class_id(name, classes)))
    if ids and colours:
        raise InputError("label_map: the keys must be either values or colours, not both")
    return LabelEncoding(tuple(ids), tuple(colours))


def resolve_class_id(name: str | None, classes: ClassSet) -> int:
    if name in classes.names:
        return classes.names.index(name)
    if name in (None, "ignore", str(IGNORE)):
        return IGNORE
    if name and name.isdecimal() and int(name) < len(classes):
        return int(name)
    error = make_unknown_name_error("class", name, [*classes.names, "ignore"])
    raise InputError(f"label_map: {error}")


def _parse_colour(key: str) -> Colour:
    if re.fullmatch(r"#[0-9a-fA-F]{6}", key):
        red, green, blue = bytes.fromhex(key[1:])
        return red, green, blue
    if match := re.fullmatch(r"[(\[]?(\d{1,3})[, ]+(\d{1,3})[, ]+(\d{1,3})[)\]]?", key):
        red, green, blue = map(int, match.groups())
        if max(red, green, blue) < 256:
            return red, green, blue
    raise InputError(f"label_map: '{key}' is neither a value nor a colour like 128,64,128")


def read_label(path: Path, classes: ClassSet, encoding: LabelEncoding = TRAIN_IDS) -> np.ndarray:
    """Read the mask at `path` as (H, W) uint8 class ids, with `IGNORE` for unlabelled pixels."""
    with open_image_header(path) as header:
        if is_lossy(header, path):
            raise InputError(
                f"{path}: is saved with lossy compression, which changes label values; "
                "export the labels again as PNG"
            )
        is_16_bit_colour = has_16_bit_colour(header)
    if encoding.colours:
        return _decode_colours(open_image(path), dict(encoding.colours), path)
    if is_16_bit_colour and (channels := read_high_depth_pixels(path)) is not None:
        return _decode_values(channels[..., 0], classes, encoding, path)
    return _decode_values(_read_values(path, encoding), classes, encoding, path)


def is_lossy(header: Image.Image, path: Path) -> bool:
    if header.format == "WEBP":
        with path.open("rb") as file:
            return b"VP8L" not in file.read(2**16)
    return header.format in ("AVIF", "JPEG", "MPO") or "jpeg" in str(header.info.get("compression"))


def map_colours_to_ids(classes: ClassSet) -> dict[Colour, int]:
    ids_by_colour = {colour: index for index, colour in enumerate(classes.colours)}
    return dict.fromkeys(classes.unlabelled_colours, IGNORE) | ids_by_colour


def _read_values(path: Path, encoding: LabelEncoding) -> np.ndarray:
    image = open_image(path)
    if image.mode == "1":
        # A set bit is 255 if `encoding` maps 255 to a class or lacks the value 1; otherwise 1.
        ids = dict(encoding.ids)
        is_255 = ids and (ids.get(255, IGNORE) != IGNORE or 1 not in ids)
        return np.asarray(image.convert("L")) // (1 if is_255 else 255)
    is_greyscale_palette = encoding.by_palette and image.mode == "P"
    values = np.asarray(image.convert("RGB") if is_greyscale_palette else image)
    if values.ndim == 2:
        return values
    if values.shape[2] >= 3 and (values[..., 1:3] != values[..., :1]).any():
        raise InputError(f"{path}: has colours, but the split's labels are encoded as values")
    return values[..., 0]


def _decode_values(
    values: np.ndarray, classes: ClassSet, encoding: LabelEncoding, path: Path
) -> np.ndarray:
    # The last entry of the lookup table represents all negative, fractional and larger values.
    table = np.full(2**16 + 1, _UNKNOWN, np.int16)
    table[list((IGNORE,) if encoding.ids else classes.unlabelled)] = IGNORE
    for value, class_id in encoding.ids or enumerate(range(len(classes))):
        table[value] = class_id
    if values.dtype == np.uint8:
        # `Image.point` is several times faster than NumPy indexing, which widens the indices.
        image = Image.fromarray(values)
        if _UNKNOWN not in table[np.flatnonzero(image.histogram())]:
            return np.asarray(image.point(table[:256].clip(0).tolist()))
    indices = values
    if values.dtype not in (np.uint8, np.uint16):
        is_in_table = (values >= 0) & (values < len(table)) & (values % 1 == 0)
        indices = np.where(is_in_table, values, len(table) - 1).astype(np.int32)
    labels = table.take(indices)
    if labels.min() != _UNKNOWN:
        return labels.astype(np.uint8)
    unknown_values = np.unique(values[labels == _UNKNOWN])
    message = f"{path}: label value {', '.join(map(str, unknown_values[:_MAX_LISTED_VALUES]))}"
    if encoding.ids:
        raise InputError(f"{message} is not in the label map")
    advice = "set `label_map` to map each value to a class"
    if classes is CLASS_SETS["cityscapes"] and unknown_values.max() < len(CITYSCAPES_IDS.ids):
        advice = "for Cityscapes labelIds, set `label_map: cityscapes-ids`"
    raise InputError(
        f"{message} is out of range; the {len(classes)} classes are 0 to {len(classes) - 1}, "
        f"and {IGNORE} is ignored; {advice}"
    )


def _decode_colours(image: Image.Image, ids_by_colour: dict[Colour, int], path: Path) -> np.ndarray:
    pixels = np.asarray(image.convert("RGB").convert("RGBX"))
    pixel_codes = pixels.view("<u4")[..., 0] & 0xFFFFFF
    colours = sorted(ids_by_colour, key=lambda colour: colour[::-1])
    colour_codes = (np.array(colours) @ (1, 2**8, 2**16)).astype(np.uint32)
    indices = colour_codes.searchsorted(pixel_codes).clip(max=len(colours) - 1)
    if (is_unknown := colour_codes[indices] != pixel_codes).any():
        unknown_colours = np.unique(pixels[is_unknown][:10_000, :3], axis=0)[:_MAX_LISTED_VALUES]
        raise InputError(
            f"{path}: colour {', '.join(str(tuple(rgb)) for rgb in unknown_colours.tolist())} "
            "belongs to no class; the split's labels are encoded as colours, so add it to "
            "`label_map`"
        )
    return np.array([ids_by_colour[colour] for colour in colours], np.uint8)[indices]
