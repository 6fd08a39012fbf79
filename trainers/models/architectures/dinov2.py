"""DINOv2 (Oquab et al., 2024), tuned through low-rank adapters (LoRA)."""

from collections.abc import Sequence
from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ..segmenter import PretrainedSettings, Segmenter, resize_to_stride_multiple
from .fpn import FpnDecoder
from .lora import add_lora
from .timm_backbone import create_encoder, get_hub_location

_TIMM_NAME = "vit_{}_patch14_dinov2.lvd142m"
_PATCH_SIZE = 14
_DEPTHS = {"small": 12, "base": 12, "large": 24}
_UPSCALE_FACTORS = 4, 2, 1, 1


class Dinov2Settings(PretrainedSettings):
    size: Literal["small", "base", "large"] = "small"
    decoder_width: PositiveInt = 64
    adapter_rank: NonNegativeInt = 8
    """The LoRA rank. 0 fine-tunes all weights."""
    prediction_scale: PositiveFloat = 1.0
    """The upscaling factor for whole images at inference, which makes the patch grid finer."""

    def get_default_weights(self) -> str | None:
        return get_hub_location(_TIMM_NAME.format(self.size))


class Dinov2(Segmenter):
    settings: Dinov2Settings

    def __init__(self, settings: Dinov2Settings, class_count: int, pretrained: bool) -> None:
        super().__init__(settings, class_count, pretrained)
        self.prediction_scale = settings.prediction_scale
        name, depth = _TIMM_NAME.format(settings.size), _DEPTHS[settings.size]
        indices = tuple(range(depth // 4 - 1, depth, depth // 4))
        self.encoder = encoder = create_encoder(
            name, settings, pretrained, out_indices=indices, dynamic_img_size=True
        )
        encoder.norm = True
        if settings.adapter_rank:
            add_lora(encoder, settings.adapter_rank)
        self.map_widths = encoder.feature_info.channels()
        self.feature_width = settings.decoder_width
        self.decoder = PatchDecoder(self.map_widths, self.feature_width)
        self.classifier = nn.Conv2d(self.feature_width, class_count, 1)

    def extract(self, normalized: Tensor) -> list[Tensor]:
        return self.encoder(resize_to_stride_multiple(normalized, _PATCH_SIZE))


class PatchDecoder(nn.Module):
    """An FPN that pixel-shuffles early blocks' tokens, to resolve objects thinner than a patch."""

    def __init__(self, map_widths: Sequence[int], channels: int) -> None:
        super().__init__()
        self.unfold = nn.ModuleList(
            nn.Sequential(nn.Conv2d(in_channels, channels * factor**2, 1), nn.PixelShuffle(factor))
            for in_channels, factor in zip(map_widths, _UPSCALE_FACTORS, strict=True)
        )
        self.pyramid = FpnDecoder([channels] * len(map_widths), channels)

    def forward(self, feature_maps: Sequence[Tensor]) -> Tensor:
        pairs = zip(self.unfold, feature_maps, strict=True)
        return self.pyramid([unfold(level) for unfold, level in pairs])
