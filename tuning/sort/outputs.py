"""The output of `squall sort`: a file list and a contact sheet per group, and one config."""

from collections.abc import Mapping

import yaml
from PIL import Image, ImageOps

from ...trainers.core.outputs import OutputDirectory
from ...trainers.core.uris import format_location
from ...trainers.data.frames import select_evenly_spaced
from ...trainers.data.sources.decoding import read_image
from ...trainers.data.sources.media_files import MediaFiles
from ...trainers.data.sources.video import read_video

CONFIG_FILENAME = "config.yaml"
_COLUMNS, _ROWS, _THUMBNAIL_SIZE = 6, 4, (240, 160)
_CONFIG_HEADER = """\
# Set `classes` and `source`. Then check each group's contact sheet, and rename or delete its
# target. To merge two groups, concatenate their lists.
base: small
classes: cityscapes
source: {images: clear/images, labels: clear/labels}
"""


def write_groups(
    output_directory: OutputDirectory, media: MediaFiles, groups: Mapping[str, list[str]]
) -> None:
    """Write the output for `groups`, whose file names are ordered by distance to the centre."""
    targets = [
        {"name": group, "images": format_location(media.directory), "image_list": f"{group}.txt"}
        for group in groups
    ]
    with output_directory.stage_files() as staging:
        for group, names in groups.items():
            lines = "".join(f"{name}\n" for name in sorted(names))
            (staging / f"{group}.txt").write_text(lines, "utf-8", "surrogateescape")
            _build_contact_sheet(media, names).save(staging / f"{group}.jpg", quality=85)
        text = yaml.safe_dump({"targets": targets}, sort_keys=False, allow_unicode=True)
        (staging / CONFIG_FILENAME).write_text(_CONFIG_HEADER + text, "utf-8")
    for path in list(output_directory.path.glob("group-*")):
        if path.stem not in groups:
            output_directory.remove_file(path)


def _build_contact_sheet(media: MediaFiles, names: list[str]) -> Image.Image:
    indices = select_evenly_spaced(names, _COLUMNS * _ROWS)
    row_count, (width, height) = -(-len(indices) // _COLUMNS), _THUMBNAIL_SIZE
    sheet = Image.new("RGB", (_COLUMNS * width, row_count * height), "white")
    for position, index in enumerate(indices):
        name, (row, column) = names[index], divmod(position, _COLUMNS)
        video = media.videos.get(name)
        image = next(read_video(video)).to_image() if video else read_image(media.images[name])
        thumbnail = ImageOps.contain(image, (width - 2, height - 2))
        sheet.paste(thumbnail, (column * width, row * height))
    return sheet
