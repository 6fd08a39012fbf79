"""DeepLabV2 (Chen et al., 2018) on a ResNet with an output stride of 8."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from ..segmenter import Encoding, Output, PretrainedSettings, Segmenter, WeightedLogits
from .timm_backbone import create_encoder, get_hub_location

DILATIONS = 6, 12, 18, 24


class DeepLabSettings(PretrainedSettings):
    backbone: str = "resnet101c.gluon_in1k"
    """A timm ResNet. The default has the three-layer stem that MIC uses."""
    dilations: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = DILATIONS
    auxiliary_weight: NonNegativeFloat = 0.0
    """The loss weight of an auxiliary head on the third stage, as in AdvEnt. 0 disables it."""

    def get_default_weights(self) -> str | None:
        return get_hub_location(self.backbone)


class DeepLabV2(Segmenter):
    settings: DeepLabSettings

    def __init__(self, settings: DeepLabSettings, class_count: int, pretrained: bool) -> None:
        super().__init__(settings, class_count, pretrained)
        self.encoder = encoder = create_encoder(
            settings.backbone, settings, pretrained, output_stride=8, out_indices=(1, 2, 3, 4)
        )
        *_, third_stage_channels, self.feature_width = encoder.feature_info.channels()
        self.map_widths = [self.feature_width]
        self.decoder = LastMap()
        self.classifier = Aspp(self.feature_width, class_count, settings.dilations)
        if settings.auxiliary_weight:
            self.auxiliary = Aspp(third_stage_channels, class_count, settings.dilations)

    def decode(self, encoding: Encoding) -> Output:
        output, weight = super().decode(encoding), self.settings.auxiliary_weight
        if not (weight and self.training):
            return output
        with self.autocast():
            auxiliary = WeightedLogits(self.auxiliary(encoding.feature_maps[-2]).float(), weight)
        return output._replace(weighted_logits=(*output.loss_inputs, auxiliary))


class Aspp(nn.ModuleList):
    """Atrous spatial pyramid pooling (ASPP): the sum of classifiers with different dilations."""

    def __init__(self, in_channels: int, class_count: int, dilations: Sequence[int]) -> None:
        layers = [nn.Conv2d(in_channels, class_count, 3, 1, rate, rate) for rate in dilations]
        for layer in layers:
            nn.init.normal_(layer.weight, std=0.01)
        super().__init__(layers)

    def forward(self, features: Tensor) -> Tensor:
        first, *others = (layer(features) for layer in self)
        return sum(others, first)


class LastMap(nn.Sequential):
    """A decoder that applies its layers, if any, to the coarsest feature map."""

    def forward(self, feature_maps: Sequence[Tensor]) -> Tensor:
        return super().forward(feature_maps[-1])
