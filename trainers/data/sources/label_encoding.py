"""Inference of one label encoding from all masks of a split."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from ...core.errors import InputError
from ..classes import BLACK, IGNORE, ClassSet, Colour
from .decoding import has_16_bit_colour, open_image, open_image_header
from .labels import TRAIN_IDS, LabelEncoding, is_lossy, map_colours_to_ids

_WHITE = 255, 255, 255
BINARY = LabelEncoding(((0, 0), (1, 1), (255, 1), (2**16 - 1, 1)))


class _ColourUsage(NamedTuple):
    colours: set[Colour]
    """The displayed colours of all files."""
    direct_colours: set[Colour]
    """The colours of the files without a palette."""
    palette: dict[int, set[Colour]]
    """The colours of each used palette index, over all files."""


def infer_label_encoding(
    paths: Sequence[Path], classes: ClassSet, declared: LabelEncoding = TRAIN_IDS
) -> tuple[LabelEncoding, str]:
    """Return the encoding of the masks at `paths`, and its description.

    `declared` is the encoding that `label_map` or the file names specify.
    """
    if declared.colours:
        return declared, "colours, mapped by `label_map`"
    may_be_binary = len(classes) == 2 and not declared.ids
    if may_be_binary or any(map(_has_colour_mode, paths)):
        usage = _collect_colour_usage(paths)
        binary_note = f"0 for {classes.names[0]} and 255 for {classes.names[1]}"
        if usage.palette and _are_indices_labels(usage, classes, declared):
            if may_be_binary and usage.palette.keys() <= {0, 255} and 255 in usage.palette:
                return BINARY, binary_note
            return declared, f"palette indices, {_describe_values(classes, declared)}"
        declared = replace(declared, by_palette=bool(usage.palette))
        if may_be_binary and _WHITE in usage.colours and usage.colours <= {BLACK, _WHITE}:
            return replace(BINARY, by_palette=declared.by_palette), binary_note
        ids_by_colour = map_colours_to_ids(classes)
        has_class_colours = usage.colours <= ids_by_colour.keys()
        has_label_values = _are_label_values((red for red, *_ in usage.colours), classes, declared)
        if (has_class_colours and not has_label_values) or not _are_grey(usage.colours):
            encoding = LabelEncoding((), tuple(ids_by_colour.items()), declared.any_size)
            return encoding, "class colours; black is ignored"
    return declared, f"grey values, {_describe_values(classes, declared)}"


def _describe_values(classes: ClassSet, encoding: LabelEncoding) -> str:
    if encoding.ids:
        return "mapped by `label_map`"
    ignored = " and ".join(map(str, classes.unlabelled))
    return f"with 0 to {len(classes) - 1} for the classes, and {ignored} ignored"


def _are_indices_labels(usage: _ColourUsage, classes: ClassSet, declared: LabelEncoding) -> bool:
    """Test whether the palettes are consistent and no palette colour contradicts its index."""
    if not _are_grey(usage.direct_colours) or max(map(len, usage.palette.values())) > 1:
        return False
    palette = {index: colour for index, (colour,) in usage.palette.items()}
    if all(colour == _compute_voc_colour(index) for index, colour in palette.items()):
        return True
    colours = set(palette.values())
    if _are_grey(colours):
        greys_are_labels = _are_label_values((red for red, *_ in colours), classes, declared)
        if len(colours) == len(palette) and colours - {BLACK, _WHITE}:
            # A PNG optimiser converts a greyscale image to a palette of its grey values.
            if greys_are_labels:
                return False
        elif (len(classes) == 2 and palette.get(0) == _WHITE) or (
            declared.ids and greys_are_labels and not _are_label_values(palette, classes, declared)
        ):
            return False
    if declared.ids:
        return True
    ids_by_colour = map_colours_to_ids(classes)
    class_ids = {
        index: ids_by_colour[colour] for index, colour in palette.items() if colour in ids_by_colour
    }
    return set(class_ids.values()) <= {IGNORE} or all(
        class_id == (IGNORE if index in classes.unlabelled else index)
        for index, class_id in class_ids.items()
    )


def _compute_voc_colour(index: int) -> Colour:
    """Compute entry `index` of the Pascal VOC palette, which LabelMe and other tools also use."""
    red, green, blue = (
        sum((index >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(3))
        for channel in range(3)
    )
    return red, green, blue


def _are_grey(colours: Iterable[Colour]) -> bool:
    return all(red == green == blue for red, green, blue in colours)


def _are_label_values(values: Iterable[int], classes: ClassSet, encoding: LabelEncoding) -> bool:
    valid_values = dict(encoding.ids) or [*range(len(classes)), *classes.unlabelled]
    return all(value == IGNORE or value in valid_values for value in values)


def _has_colour_mode(path: Path) -> bool:
    try:
        with open_image_header(path) as header:
            return header.mode.startswith(("P", "RGB")) and not has_16_bit_colour(header)
    except InputError:
        return False


def _collect_colour_usage(paths: Sequence[Path]) -> _ColourUsage:
    usage = _ColourUsage(set(), set(), defaultdict(set))
    with ThreadPoolExecutor() as pool:
        for used_colours in pool.map(_read_used_colours, paths):
            for index, colour in used_colours:
                usage.colours.add(colour)
                (usage.direct_colours if index is None else usage.palette[index]).add(colour)
    return usage


def _read_used_colours(path: Path) -> list[tuple[int | None, Colour]]:
    """List the (palette index or `None`, colour) pairs that the pixels of `path` use."""
    try:
        with open_image_header(path) as header:
            if has_16_bit_colour(header) or is_lossy(header, path):
                return []
        image = open_image(path)
    except InputError:
        # `read_label` reports an invalid file later.
        return []
    if image.mode != "P":
        histogram = image.convert("RGB").getcolors(2**12) or []
        return [(None, colour) for _, colour in histogram]  # type: ignore[misc]
    palette = dict(enumerate(batched(image.getpalette() or [], 3, strict=True)))
    indices = [index for index, count in enumerate(image.histogram()) if count]
    return [(index, palette.get(index, BLACK)) for index in indices]
