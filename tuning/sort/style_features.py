"""Style features: a description of an image's or video's appearance, independent of its layout."""

from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from ...trainers.core.errors import InputError
from ...trainers.core.hardware import select_hardware
from ...trainers.core.prefetch import prefetch_map
from ...trainers.core.seeding import seed_torch_rng
from ...trainers.data.batches import to_image_tensor
from ...trainers.data.progress import track_progress
from ...trainers.data.sources.decoding import detect_white_level, read_image
from ...trainers.data.sources.media_files import MediaFiles
from ...trainers.data.sources.video_sampling import sample_video
from ...trainers.models.architectures.timm_backbone import TimmSettings, create_encoder

_ENCODER, _FEATURE_LEVELS = "resnet18.a1_in1k", (0, 1, 2)
_INPUT_SIZE = 168, 112
_VIDEO_FRAMES_PER_SECOND = 0.2
_BATCH_SIZE = 32


class StyleFeatures(NamedTuple):
    names: list[str]
    styles: list[np.ndarray]
    """One array (files, 2 · channels) per feature level: channel means, then deviations."""
    errors: list[str]


class StyleEncoder:
    """An extractor of early-layer channel statistics, which describe lighting and texture."""

    def __init__(self, weights: Path | None) -> None:
        settings = TimmSettings(name=_ENCODER, weights=weights and str(weights))
        self.device = select_hardware().device
        with seed_torch_rng("sort"):
            encoder = create_encoder(_ENCODER, settings, True, out_indices=_FEATURE_LEVELS)
        self.encoder = encoder.eval().to(self.device)
        self.mean, self.std = (
            torch.tensor(encoder.pretrained_cfg[key], device=self.device)[:, None, None]
            for key in ("mean", "std")
        )

    @torch.no_grad()
    def __call__(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        images = to_image_tensor(np.stack(arrays), self.device)
        feature_maps = self.encoder((images - self.mean) / self.std)
        styles = (torch.cat([level.mean((2, 3)), level.std((2, 3))], 1) for level in feature_maps)
        return [style.cpu().numpy() for style in styles]


def extract_style_features(media: MediaFiles, encoder: StyleEncoder) -> StyleFeatures:
    """Encode each file, averaging over the frames of a video. Collect read errors in `errors`."""
    names: list[str] = []
    errors: list[str] = []
    batches = []
    for batch in batched(_read_images(media.images, errors), _BATCH_SIZE, strict=False):
        names += [name for name, _ in batch]
        batches.append(encoder([array for _, array in batch]))
    for name, path in media.videos.items():
        try:
            styles = [
                encoder([_resize_image(frame.to_image())])
                for frame, is_duplicate in sample_video(path, _VIDEO_FRAMES_PER_SECOND)
                if not is_duplicate
            ]
        except InputError as error:
            errors.append(str(error))
            continue
        names.append(name)
        batches.append([np.mean(level, 0) for level in zip(*styles, strict=True)])
    if not names:
        raise InputError("\n".join(errors))
    levels = [np.concatenate(level) for level in zip(*batches, strict=True)]
    return StyleFeatures(names, levels, errors)


def _read_images(paths: dict[str, Path], errors: list[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and resized image of each readable file. Append read errors to `errors`."""
    white_level = detect_white_level(paths.values())

    def try_read_image(path: Path) -> np.ndarray | str:
        try:
            return _resize_image(read_image(path, [white_level] if white_level else []))
        except InputError as error:
            return str(error)

    results = prefetch_map(try_read_image, paths.values(), torch.get_num_threads())
    with track_progress("Extracting style features", len(paths)) as update_progress:
        for read_count, (name, result) in enumerate(zip(paths, results, strict=True), 1):
            update_progress(read_count)
            if isinstance(result, str):
                errors.append(result)
            else:
                yield name, result


def _resize_image(image: Image.Image) -> np.ndarray:
    return np.asarray(image.resize(_INPUT_SIZE, Image.Resampling.BILINEAR))
