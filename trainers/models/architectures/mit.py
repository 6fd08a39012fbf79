"""The MiT encoder (Xie et al., 2021), with SegFormer's head or DAFormer's (Hoyer et al., 2022)."""

from typing import Literal

from pydantic import PositiveInt
from timm.models.pvt_v2 import PyramidVisionTransformerV2
from torch import Tensor, nn
from torch.nn import functional as F

from ..importers.files import load_weights_strictly, read_tensors
from ..importers.key_mapping import convert_mit_weights
from ..importers.wrappers import unwrap_network
from ..segmenter import PretrainedSettings, Segmenter
from .heads import DAFormerDecoder, LinearFusion, make_dropout_classifier
from .mit_block import MitBlock

_CHANNELS = 64, 128, 320, 512
MIT_SIZES = {
    "b0": ((32, 64, 160, 256), (2, 2, 2, 2)),
    "b1": (_CHANNELS, (2, 2, 2, 2)),
    "b2": (_CHANNELS, (3, 4, 6, 3)),
    "b3": (_CHANNELS, (3, 4, 18, 3)),
    "b4": (_CHANNELS, (3, 8, 27, 3)),
    "b5": (_CHANNELS, (3, 6, 40, 3)),
}
"""The channel count and the depth of each stage."""
_DROP_PATH_RATE = 0.1
# The encoder's first submodule in the original code and in two transformers versions.
_FIRST_SUBMODULES = "patch_embed1", "encoder", "stages"
# The spatial-reduction convolution of each stage needs at least one output position.
_MIN_INPUT_SIZE = 32


class MitSettings(PretrainedSettings):
    size: Literal["b0", "b1", "b2", "b3", "b4", "b5"] = "b0"

    def get_default_weights(self) -> str:
        return f"hf-hub:nvidia/mit-{self.size}"


class SegFormerSettings(MitSettings):
    decoder_width: PositiveInt | None = None
    """The decoder's channel count. By default 256 for B0 and B1, and 768 for larger sizes."""


class MitEncoder(nn.Module):
    """The MiT encoder, built from timm's PVTv2, which is identical at these sizes."""

    def __init__(self, settings: MitSettings, pretrained: bool) -> None:
        super().__init__()
        self.channels, depths = MIT_SIZES[settings.size]
        pyramid = PyramidVisionTransformerV2(
            num_classes=0,
            depths=depths,
            embed_dims=self.channels,
            num_heads=(1, 2, 5, 8),
            mlp_ratios=(4, 4, 4, 4),
            drop_path_rate=_DROP_PATH_RATE,
        )
        self.patch_embed, self.stages = pyramid.patch_embed, pyramid.stages
        for stage in self.stages:
            stage.blocks = nn.ModuleList(map(MitBlock, stage.blocks))  # type: ignore[arg-type]
        if pretrained and settings.pretrained:
            location = settings.weights or settings.get_default_weights()
            tensors = read_tensors(location)
            candidates = (unwrap_network(tensors, (name,), location) for name in _FIRST_SUBMODULES)
            weights = next(filter(None, candidates), tensors)
            load_weights_strictly(self, convert_mit_weights(weights), location)

    def forward(self, images: Tensor) -> list[Tensor]:
        if min(images.shape[2:]) < _MIN_INPUT_SIZE:
            size = [max(_MIN_INPUT_SIZE, length) for length in images.shape[2:]]
            images = F.interpolate(images, size)
        feature_maps = [self.patch_embed(images)]
        for stage in self.stages:
            feature_maps.append(stage(feature_maps[-1]))
        return feature_maps[1:]


class DAFormer(Segmenter):
    settings: MitSettings

    def __init__(self, settings: MitSettings, class_count: int, pretrained: bool) -> None:
        super().__init__(settings, class_count, pretrained)
        self.encoder = encoder = MitEncoder(settings, pretrained)
        self.map_widths, self.feature_width = encoder.channels, 256
        self.decoder = DAFormerDecoder(self.map_widths, self.feature_width)
        self.classifier = make_dropout_classifier(self.feature_width, class_count)


class SegFormer(Segmenter):
    settings: SegFormerSettings

    def __init__(self, settings: SegFormerSettings, class_count: int, pretrained: bool) -> None:
        super().__init__(settings, class_count, pretrained)
        self.encoder = encoder = MitEncoder(settings, pretrained)
        self.map_widths = encoder.channels
        self.feature_width = settings.decoder_width or (256 if settings.size <= "b1" else 768)
        self.decoder = LinearFusion(self.map_widths, self.feature_width)
        self.classifier = make_dropout_classifier(self.feature_width, class_count)
