"""The decoders of SegFormer and DAFormer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..ops.dilated import DilatedDepthwise
from ..ops.recomputation import run_with_checkpointing
from ..ops.upsampling import upsample_maps
from ..ops.winograd import WinogradConv
from .fpn import append_norm_relu, make_conv_norm_relu

_DILATIONS = 6, 12, 18
# Below this element count, checkpointing the branches saves at most 200 MB in half precision.
_MIN_CHECKPOINTED_ELEMENTS = 2**24


def make_dropout_classifier(channels: int, class_count: int) -> nn.Sequential:
    classifier = nn.Conv2d(channels, class_count, 1)
    nn.init.normal_(classifier.weight, std=0.01)
    assert classifier.bias is not None
    nn.init.zeros_(classifier.bias)
    return nn.Sequential(nn.Dropout2d(0.1), classifier)


class LinearFusion(nn.Module):
    """SegFormer's decoder: embed, upsample, concatenate, 1×1 convolution, BatchNorm and ReLU.

    The steps before BatchNorm are linear, so each level needs one product at its own resolution.
    """

    def __init__(self, map_widths: Sequence[int], channels: int) -> None:
        super().__init__()
        self.embed = nn.ModuleList(nn.Linear(in_channels, channels) for in_channels in map_widths)
        self.fuse = make_conv_norm_relu(channels * len(map_widths), channels, 1)

    def forward(self, feature_maps: Sequence[Tensor]) -> Tensor:
        convolution, norm, relu = self.fuse
        blocks = convolution.weight.flatten(1).chunk(len(self.embed), 1)  # type: ignore[operator]
        inputs = feature_maps[-len(blocks) :]
        finest, *others = (
            _project_pixels(level, block @ embed.weight, block @ embed.bias)  # type: ignore[operator]
            for level, block, embed in zip(inputs, blocks, self.embed, strict=True)
        )
        return relu(norm(sum((upsample_maps(level, finest.shape[2:]) for level in others), finest)))


class DAFormerDecoder(LinearFusion):
    """`LinearFusion` in parallel with three dilated separable branches on the embedded levels."""

    def __init__(self, map_widths: Sequence[int], channels: int) -> None:
        super().__init__(map_widths, channels)
        stacked = channels * len(map_widths)
        self.branches = nn.ModuleList(
            nn.Sequential(
                append_norm_relu(DilatedDepthwise(stacked, dilation)),
                make_conv_norm_relu(stacked, channels, 1),
            )
            for dilation in _DILATIONS
        )
        self.bottleneck = append_norm_relu(WinogradConv(channels * (1 + len(_DILATIONS)), channels))

    def forward(self, feature_maps: Sequence[Tensor]) -> Tensor:
        size = feature_maps[0].shape[2:]
        embedded = (
            upsample_maps(_project_pixels(level, embed.weight, embed.bias), size)  # type: ignore[arg-type]
            for level, embed in zip(feature_maps, self.embed, strict=True)
        )
        stacked = torch.cat(list(embedded), 1)
        fused = super().forward(feature_maps)
        branches = [_run_separable_branch(branch, stacked) for branch in self.branches]
        return self.bottleneck(torch.cat([fused, *branches], 1))


def _run_separable_branch(branch: Any, stacked: Tensor) -> Tensor:
    depthwise, (pointwise, norm, relu) = branch

    def run_convolutions(features: Tensor) -> Tensor:
        return _project_pixels(depthwise(features), pointwise.weight.flatten(1))

    if stacked.numel() > _MIN_CHECKPOINTED_ELEMENTS:
        return relu(norm(run_with_checkpointing(run_convolutions, stacked, depthwise)))
    return relu(norm(run_convolutions(stacked)))


def _project_pixels(level: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(level.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2)
