"""Knowledge distillation: a stronger model labels each whole target image once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from ...core.settings import compute_digest
from ...data.batches import Crops, to_device, to_image_tensor
from ...data.cache import ArrayCache
from ...data.classes import IGNORE
from ...data.frames import Frames
from ...data.sources.decoding import extend_white_levels
from ...inference.predictor import Predictor, compute_argmax_labels, compute_image_logits
from ...step import PseudoLabels


class GuideModel(NamedTuple):
    predictor: Predictor
    image_width: int | None = None
    white_levels: tuple[int, ...] = ()


@dataclass(frozen=True)
class Guide:
    key: str
    """A cache key that changes with the guide's weights."""
    load: Callable[[], GuideModel]
    """A loader of the model, called only if a label is not cached."""


class GuideLabeler:
    """A guide's labels for one stage's targets. A frame is labelled when it is first sampled."""

    def __init__(
        self, guide: Guide, targets: Sequence[Frames], cache: ArrayCache | None = None
    ) -> None:
        """Store the labels in `cache`, or by default in the frame cache of each target."""
        self.guide = guide
        self.cache = cache
        self.targets = targets
        self.keys = [compute_digest(guide.key, frames.get_fingerprint()) for frames in targets]
        self._model: GuideModel | None = None

    def get_pseudo_labels(self, crops: Crops, class_count: int) -> PseudoLabels:
        """Crop the whole-image labels at the windows of `crops`. Valid pixels have weight 1."""
        height, width = crops.labels.shape[1:]
        crop_labels = np.full(crops.labels.shape, IGNORE, np.uint8)
        for crop, domain_index, (frame_index, top, left, direction) in zip(
            crop_labels, crops.domains, crops.windows, strict=True
        ):
            frame_labels = self._get_frame_labels(domain_index, int(frame_index))
            window = frame_labels[top : top + height, left : left + width]
            crop[:, ::direction][: window.shape[0], : window.shape[1]] = window
        labels = to_device(crop_labels, crops.labels.device).long()
        one_hot = labels[:, None] == torch.arange(class_count, device=labels.device)[:, None, None]
        return PseudoLabels(labels, crops.valid.float(), one_hot.float())

    def _get_frame_labels(self, domain_index: int, frame_index: int) -> np.ndarray:
        frames = self.targets[domain_index]
        arrays = (self.cache or frames.cache).fetch_arrays(
            compute_digest(self.keys[domain_index], frame_index),
            lambda: {"labels": self._predict_frame_labels(domain_index, frame_index)},
        )
        return arrays["labels"]

    def _predict_frame_labels(self, domain_index: int, index: int) -> np.ndarray:
        """Predict labels at the guide's width from the mean logits of the frame and its mirror."""
        frames = self.targets[domain_index]
        predictor, width, guide_levels = self._model = self._model or self.guide.load()
        if (levels := frames.white_levels) and guide_levels:
            levels = extend_white_levels(guide_levels, max(levels))
        selector = predictor.width_selector
        default_width = None if predictor.network.is_inference_only else frames.width
        widths = selector.widths if selector else [width or default_width]
        images = [replace(frames, width=w, white_levels=levels)[index].image for w in widths]
        pixels = images[selector.select_index(images) if selector else 0]
        image = to_image_tensor(pixels[None], predictor.device)
        network = predictor.select_network(image)
        logits = compute_image_logits(network, torch.cat([image, image.flip(3)]))
        mean_logits = (logits[:1] + logits[1:].flip(3)) / 2
        return compute_argmax_labels(mean_logits, frames.get_label_size(index)).byte().cpu().numpy()
