"""A small feature pyramid network (FPN) for any encoder."""

from collections.abc import Sequence

from torch import Tensor, nn

from ..segmenter import resize_maps


def make_conv_norm_relu(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
) -> nn.Sequential:
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return append_norm_relu(layer)


def append_norm_relu(layer: nn.Conv2d) -> nn.Sequential:
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels), nn.ReLU(inplace=True))


class FpnDecoder(nn.Module):
    """A decoder that projects each level to `channels`, sums them top-down, and smooths the sum."""

    def __init__(self, map_widths: Sequence[int], channels: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(make_conv_norm_relu(dim, channels, 1) for dim in map_widths)
        self.smooth = make_conv_norm_relu(channels, channels, 3)

    def forward(self, feature_maps: Sequence[Tensor]) -> Tensor:
        projected = [layer(level) for layer, level in zip(self.lateral, feature_maps, strict=True)]
        merged = projected.pop()
        for finer in reversed(projected):
            merged = finer + resize_maps(merged, finer.shape[2:])
        return self.smooth(merged)
