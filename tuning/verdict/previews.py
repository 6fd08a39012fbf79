"""Preview images: frames beside the predictions of both models and the witness."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from ...trainers.core.outputs import OutputDirectory
from ...trainers.data.frames import Frames
from ...trainers.inference.predictor import Predictor, compute_argmax_labels
from ..tracking.visualization import render_legend
from .evidence import Evidence
from .record import PREVIEW_DIRECTORY, Preview

_FRAMES_PER_PREVIEW = 3
_TILE_SIZE, _COLUMN_WIDTH, _LINE_HEIGHT, _MAX_LEGEND_WIDTH = 320, 324, 22, 640
_OPACITY = 0.65


def write_previews(
    output: OutputDirectory,
    domain_index: int,
    frames: Frames,
    evidence: Evidence,
    before: Predictor | None,
    after: Predictor,
) -> list[Preview]:
    """Write one image of the most changed frames and one of the least confident frames."""
    predictors = {"before": before, "after": after} if before else {"prediction": after}
    witness_logits = evidence.source_witness_logits
    titles = ["image", *predictors, *(["witness"] if witness_logits else [])]
    confidence, changed = evidence.after.compute_confidence(1), evidence.changed_fractions
    sort_keys = ({"changed most": -changed} if before else {}) | {"least sure": confidence}
    previews = []
    for title, sort_key in sort_keys.items():
        rows, names = [[_draw_text(text, _TILE_SIZE) for text in titles]], []
        for row in sort_key.argsort(kind="stable")[:_FRAMES_PER_PREVIEW]:
            pixels = frames[index := evidence.indices[row]].image
            logits = [predictor.compute_logits(pixels) for predictor in predictors.values()]
            logits += [witness_logits[index]] if witness_logits else []
            tiles = [image := ImageOps.contain(Image.fromarray(pixels), (_TILE_SIZE, _TILE_SIZE))]
            for scores in logits:
                labels = compute_argmax_labels(scores, image.size[::-1]).cpu().numpy()
                overlay = Image.fromarray(frames.classes.colourise_labels(labels))
                tiles.append(Image.blend(image, overlay, _OPACITY))
            names.append(frames.entries[index].name)
            caption = f"{names[-1]}: confidence {confidence[row]:.0f}%"
            caption += f", {changed[row]:.0%} of pixels changed" if before else ""
            rows += [tiles, [_draw_text(caption, len(titles) * _COLUMN_WIDTH)]]
        rows.append([Image.fromarray(render_legend(frames.classes, _MAX_LEGEND_WIDTH))])
        # A target's name need not be a valid file name, so the file has the target's index.
        file_name = f"{PREVIEW_DIRECTORY}/{domain_index}-{title.replace(' ', '-')}.jpg"
        with output.open_file(file_name, durable=False) as file:
            _compose_grid(rows).save(file, "JPEG", quality=90, subsampling=0)
        previews.append(Preview(title=title, file=file_name, frames=names))
    return previews


def _compose_grid(rows: Sequence[Sequence[Image.Image]]) -> Image.Image:
    tops = np.cumsum([0, *(tiles[0].height for tiles in rows)]).tolist()
    grid = Image.new("RGB", (len(rows[0]) * _COLUMN_WIDTH, tops.pop()), "white")
    for tiles, top in zip(rows, tops, strict=True):
        for column, tile in enumerate(tiles):
            grid.paste(tile, (column * _COLUMN_WIDTH, top))
    return grid


def _draw_text(text: str, width: int) -> Image.Image:
    image = Image.new("RGB", (width, _LINE_HEIGHT), "white")
    ImageDraw.Draw(image).text((2, 2), " ".join(text.split()), "black", font_size=14)
    return image
