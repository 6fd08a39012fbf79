"""A contact sheet with sample frames and labels of every split, after preprocessing."""

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from ...trainers.data.frames import Frames, select_evenly_spaced

_COLUMN_COUNT, _COLUMN_WIDTH, _THUMBNAIL_HEIGHT, _CAPTION_HEIGHT = 6, 240, 180, 18


def render_contact_sheet(splits: Mapping[str, Frames]) -> Image.Image:
    """Render one row per split, with each label blended over the right half of the image."""
    width, height = _COLUMN_WIDTH, _THUMBNAIL_HEIGHT + _CAPTION_HEIGHT
    sheet = Image.new("RGB", (_COLUMN_COUNT * width, len(splits) * height), "white")
    for row, (split_name, frames) in enumerate(splits.items()):
        ImageDraw.Draw(sheet).text((4, row * height + 2), split_name, "black", font_size=13)
        for column, index in enumerate(select_evenly_spaced(frames, _COLUMN_COUNT)):
            position = column * width, row * height + _CAPTION_HEIGHT
            sheet.paste(_render_thumbnail(frames, index), position)
    return sheet


def _render_thumbnail(frames: Frames, index: int) -> Image.Image:
    image, label, _ = frames[index]
    thumbnail = ImageOps.contain(Image.fromarray(image), (_COLUMN_WIDTH - 2, _THUMBNAIL_HEIGHT))
    if label is not None:
        resized_label = Image.fromarray(label).resize(thumbnail.size, Image.Resampling.NEAREST)
        colours = Image.fromarray(frames.classes.colourise_labels(np.asarray(resized_label)))
        right_half = (thumbnail.width // 2, 0, *thumbnail.size)
        thumbnail.paste(Image.blend(thumbnail, colours, 0.6).crop(right_half), right_half)
    return thumbnail
