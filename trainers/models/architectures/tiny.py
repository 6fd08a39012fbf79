"""The demo's network, which trains from scratch in seconds."""

from itertools import pairwise

from pydantic import PositiveInt
from torch import Tensor, nn

from ...core.registry import Choice
from ..segmenter import Segmenter
from .fpn import FpnDecoder, make_conv_norm_relu


class TinySettings(Choice):
    channels: PositiveInt = 16
    """The channel count of the first layer. Later layers have up to four times as many."""


class Tiny(Segmenter):
    settings: TinySettings
    encoder: nn.ModuleList

    def __init__(self, settings: TinySettings, class_count: int, pretrained: bool) -> None:
        super().__init__(settings, class_count, pretrained)
        channels = [settings.channels * factor for factor in (1, 2, 3, 4)]
        self.encoder = nn.ModuleList([make_conv_norm_relu(3, channels[0], 3, stride=2)])
        for in_channels, out_channels in pairwise(channels):
            downsample = make_conv_norm_relu(in_channels, out_channels, 3, stride=2)
            refine = make_conv_norm_relu(out_channels, out_channels, 3)
            self.encoder.append(nn.Sequential(downsample, refine))
        self.map_widths, self.feature_width = channels[1:], channels[1]
        self.decoder = FpnDecoder(self.map_widths, self.feature_width)
        self.classifier = nn.Conv2d(self.feature_width, class_count, 1)

    def extract(self, normalized: Tensor) -> list[Tensor]:
        feature_maps = [normalized]
        for level in self.encoder:
            feature_maps.append(level(feature_maps[-1]))
        return feature_maps[2:]
