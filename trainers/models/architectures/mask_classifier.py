"""The adapter for the transformers models that predict one class and one mask per query."""

from typing import Any

import torch
from pydantic import JsonValue, PositiveInt
from torch import Tensor

from ...core.errors import InputError
from ...core.registry import Choice
from ..segmenter import Output, Segmenter
from .library_adapter import import_library
from .transformers import MASK_CLASSIFIER_TYPES, build_transformers_config

_MAX_ASPECT_RATIO = 4


class MaskClassifierSettings(Choice):
    config: dict[str, JsonValue] = {"model_type": "mask2former"}  # noqa: RUF012
    """The contents of the model's `config.json`."""
    processor: dict[str, JsonValue] = {}  # noqa: RUF012
    """The contents of the model's `preprocessor_config.json`."""
    shortest_edge: PositiveInt | None = None
    """Replaces the `size` of `processor`. EoMT has a fixed input size, and ignores this field."""


class MaskClassifier(Segmenter):
    """Mask2Former, MaskFormer or EoMT, between the library's pre- and post-processing.

    The logits are the logarithms of the semantic scores Σ_query p(class) · p(mask).
    """

    settings: MaskClassifierSettings
    encoder: Any
    is_inference_only = True

    def __init__(
        self, settings: MaskClassifierSettings, class_count: int, pretrained: bool
    ) -> None:
        super().__init__(settings, class_count, pretrained)
        if pretrained:
            raise InputError(f"model: '{settings.name}' cannot be trained; use one as `guide`")
        config = build_transformers_config(settings.config, class_count)
        if config.model_type not in MASK_CLASSIFIER_TYPES:
            raise InputError(f"model_type '{config.model_type}' does not predict a mask per query")
        transformers = import_library("transformers", "transformers")
        self.encoder = transformers.AutoModelForUniversalSegmentation.from_config(config)
        processor_class = transformers.IMAGE_PROCESSOR_MAPPING[type(config)]["torchvision"]
        options = settings.processor | _get_size_options(config, settings.shortest_edge)
        self.processor = processor_class.from_dict(options)

    def forward(self, images: Tensor) -> Output:
        scores = torch.stack([self._compute_scores(image) for image in images])
        return Output(scores.clamp_min(torch.finfo().tiny).log(), scores)

    def _compute_scores(self, image: Tensor) -> Tensor:
        """Return the semantic scores (C, H, W) of `image` (3, H, W)."""
        inputs = self.processor([(255 * image).round().byte()], return_tensors="pt")
        with self.autocast():
            outputs = self.encoder(**inputs)
        outputs.class_queries_logits = outputs.class_queries_logits.float()
        outputs.masks_queries_logits = outputs.masks_queries_logits.float()
        (result,) = self.processor.post_process_semantic_segmentation(
            outputs, [tuple(image.shape[1:])], return_segmentation_scores=True
        )
        return result.segmentation_scores


def _get_size_options(config: Any, shortest_edge: int | None) -> dict[str, Any]:
    """Return the processor options that replace those of the checkpoint."""
    if config.model_type.startswith("eomt"):
        # Panoptic checkpoints pad to a square, which the semantic post-processing does not undo.
        size = {"shortest_edge": config.image_size, "longest_edge": None}
        return {"do_resize": True, "size": size, "do_split_image": True, "do_pad": False}
    if not shortest_edge:
        return {}
    size = {"shortest_edge": shortest_edge, "longest_edge": _MAX_ASPECT_RATIO * shortest_edge}
    return {"do_resize": True, "size": size}
