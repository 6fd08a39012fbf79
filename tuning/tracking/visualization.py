"""Images of training steps for TensorBoard, and prediction previews for the report."""

import math

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from ...trainers.data.batches import to_rgb_pixels
from ...trainers.data.classes import ClassSet
from ...trainers.data.frames import Frames
from ...trainers.inference.predictor import Predictor
from ...trainers.models import Segmenter, resize_maps
from ...trainers.step import StepResult
from ..storage.run_directory import RunDirectory

_IMAGE_COUNT = 4
_PREVIEW_SIZE = 240, 240
_MIN_STRIP_WIDTH = 480
_LEGEND_COLUMNS = 4


@torch.no_grad()
def render_step_images(
    result: StepResult, student: Segmenter, classes: ClassSet
) -> dict[str, np.ndarray]:
    """Render the first crops of the batch as RGB strips (H, W, 3), labels with a legend."""
    batch = result.step.batch
    images = batch["target"].images[:_IMAGE_COUNT]
    prediction = (
        resize_maps(student.eval()(images).logits, batch["target"].labels.shape[1:]).max(1).indices
    )
    rendered, labels = (
        {"image": _concatenate_strip(to_rgb_pixels(images))},
        {"prediction": prediction},
    )
    if result.mix:
        rendered["mix"] = _concatenate_strip(to_rgb_pixels(result.mix.images[:_IMAGE_COUNT]))
    if result.pseudo:
        labels["pseudo_label"] = result.pseudo.labels[:_IMAGE_COUNT]
    for name, class_ids in labels.items():
        strip = _concatenate_strip(classes.colourise_labels(class_ids.cpu().numpy()))
        rendered[name] = np.vstack([strip, render_legend(classes, strip.shape[1])])
    return rendered


def render_legend(classes: ClassSet, width: int) -> np.ndarray:
    """Render the color and name of each class, with a font size proportional to `width`."""
    column_width, line_height = width // _LEGEND_COLUMNS, width // 22
    height = line_height * math.ceil(len(classes) / _LEGEND_COLUMNS)
    canvas = Image.new("RGB", (width, height), "white")
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(0.7 * line_height)
    for index, (name, color) in enumerate(zip(classes.names, classes.colours, strict=True)):
        left, top = index % _LEGEND_COLUMNS * column_width, index // _LEGEND_COLUMNS * line_height
        # Erase any overflow of the name in the previous column.
        draw.rectangle((left, top, width, top + line_height), "white")
        draw.rectangle((left + 2, top + 3, left + line_height - 4, top + line_height - 3), color)
        position = left + line_height, top + line_height / 2
        draw.text(position, " ".join(name.split()), "black", font, "lm")
    return np.asarray(canvas)


def write_previews(
    directory: RunDirectory, domain_index: int, row: int, predictor: Predictor, frames: Frames
) -> None:
    """Write the prediction for the middle frame and, if `row` is 0, its image and label."""
    image, label, _ = frames[len(frames) // 2]
    prediction = predictor.predict_labels(image, image.shape[:2]).cpu().numpy()
    rendered = {str(row): frames.classes.colourise_labels(prediction)}
    if row == 0:
        rendered["image"] = image
        if label is not None:
            rendered["label"] = frames.classes.colourise_labels(label)
    for suffix, pixels in rendered.items():
        canvas = Image.fromarray(pixels)
        resample = Image.Resampling.BILINEAR if suffix == "image" else Image.Resampling.NEAREST
        canvas.thumbnail(_PREVIEW_SIZE, resample, reducing_gap=None)
        path = directory.get_preview_file(domain_index, suffix)
        with directory.output.open_file(path, durable=False) as file:
            canvas.save(file, "PNG")


def _concatenate_strip(stack: np.ndarray) -> np.ndarray:
    strip = np.hstack(list(stack))
    zoom = math.ceil(_MIN_STRIP_WIDTH / strip.shape[1])
    return strip.repeat(zoom, 0).repeat(zoom, 1)
