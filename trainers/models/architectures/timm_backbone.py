"""Any timm model as the encoder, with a light FPN decoder."""

import inspect
from contextlib import suppress
from functools import cache
from typing import Any

import timm
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from ...core.errors import InputError
from ...core.paths import HUB_PREFIX
from ..importers.files import list_shards, locate_weights, read_tensors
from ..importers.hub import format_download_error
from ..segmenter import PretrainedSettings, Segmenter, resize_to_stride_multiple
from .fpn import FpnDecoder
from .lora import add_lora

# Constructor arguments that let a transformer accept any input size.
_ANY_SIZE_OPTIONS = ("dynamic_img_size", True), ("strict_img_size", False)


class TimmSettings(PretrainedSettings):
    decoder_width: PositiveInt = 64
    max_stride: PositiveInt = 32
    """The largest feature stride. Deeper backbone stages are omitted."""
    adapter_rank: NonNegativeInt = 0
    """The rank of LoRA adapters on a frozen backbone. 0 fine-tunes all weights."""

    def get_default_weights(self) -> str | None:
        return get_hub_location(self.name)


list_timm_models = cache(timm.list_models)


def get_hub_location(name: str) -> str | None:
    """Return the location of the default weights of the timm model `name`, if it is on the hub."""
    with suppress(RuntimeError):  # `create_encoder` reports an invalid tag.
        if (config := timm.get_pretrained_cfg(name)) and config.hf_hub_id:
            return HUB_PREFIX + config.hf_hub_id
    return None


class TimmSegmenter(Segmenter):
    settings: TimmSettings

    def __init__(self, settings: TimmSettings, class_count: int, pretrained: bool) -> None:
        super().__init__(settings, class_count, pretrained)
        options = _get_pyramid_options(settings.name, settings.max_stride)
        self.encoder = encoder = create_encoder(settings.name, settings, pretrained, **options)
        if settings.adapter_rank:
            add_lora(encoder, settings.adapter_rank)
        self.set_normalization(encoder.pretrained_cfg["mean"], encoder.pretrained_cfg["std"])
        self.stride: int = max(encoder.feature_info.reduction())
        self.is_nhwc = getattr(encoder, "output_fmt", None) == "NHWC"
        self.map_widths = encoder.feature_info.channels()
        self.feature_width = settings.decoder_width
        self.decoder = FpnDecoder(self.map_widths, self.feature_width)
        self.classifier = nn.Conv2d(self.feature_width, class_count, 1)

    def extract(self, normalized: Tensor) -> list[Tensor]:
        levels = self.encoder(resize_to_stride_multiple(normalized, self.stride))
        return [level.permute(0, 3, 1, 2) for level in levels] if self.is_nhwc else levels


def create_encoder(
    name: str, settings: PretrainedSettings, pretrained: bool, **options: Any
) -> Any:
    """Create timm's feature extractor, with `settings.weights` or the default weights."""
    pretrained = pretrained and settings.pretrained
    if pretrained and settings.weights:
        path = locate_weights(settings.weights)
        overlay = {"state_dict": read_tensors(path)} if list_shards(path) else {"file": str(path)}
        options["pretrained_cfg_overlay"] = overlay
    try:
        return timm.create_model(name, pretrained, features_only=True, **options)
    except (OSError, RuntimeError, TypeError) as error:
        raise InputError(f"model '{name}' {format_download_error(error)}") from error


def _get_pyramid_options(name: str, max_stride: int) -> dict[str, Any]:
    """Return the timm arguments for strides 4 to `max_stride` and arbitrary input sizes."""
    try:
        with torch.device("meta"):
            parameters = inspect.signature(type(timm.create_model(name))).parameters
            options: Any = {key: value for key, value in _ANY_SIZE_OPTIONS if key in parameters}
            levels: Any = timm.create_model(name, features_only=True, **options).feature_info
    except RuntimeError as error:
        raise InputError(f"model '{name}' cannot be loaded: {error}") from error
    strides = zip(levels.out_indices, levels.reduction(), strict=True)
    indices = tuple(index for index, stride in strides if 4 <= stride <= max_stride)
    if not indices:
        raise InputError(f"model '{name}' has no feature map with a stride from 4 to {max_stride}")
    return options | {"out_indices": indices}
