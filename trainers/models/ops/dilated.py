"""A dilated depthwise convolution computed on sub-grids.

PyTorch's CPU kernels and cuDNN fall back to a loop that is 10 to 100 times slower for this layer.
A convolution with dilation d equals an undilated one on each of the d × d interleaved sub-grids,
which has a fast kernel.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight


class DilatedDepthwise(nn.Conv2d):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__(channels, channels, 3, 1, dilation, dilation, channels, bias=False)

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return super().forward(inputs)
        return _SubgridConvolution.apply(inputs, self.weight.to(inputs.dtype), self.dilation[0])


class _SubgridConvolution(torch.autograd.Function):
    """A custom backward pass, so that parallel branches save one shared input and no copies."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, dilation: int) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.dilation = dilation
        return _convolve_subgrids(_split_subgrids(inputs, dilation), weight, dilation, inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        (inputs, weight), dilation = context.saved_tensors, context.dilation
        gradient = _split_subgrids(gradient, dilation)
        weight_gradient = conv2d_weight(
            _split_subgrids(inputs, dilation), weight.shape, gradient, padding=1, groups=len(weight)
        )
        input_gradient = _convolve_subgrids(gradient, weight.flip(2, 3), dilation, inputs)
        return input_gradient, weight_gradient, None


def _split_subgrids(dense: Tensor, dilation: int) -> Tensor:
    """Rearrange (B, C, H, W) to (B·d·d, C, ⌈H/d⌉, ⌈W/d⌉), padded with zeros."""
    batch_size, channels, height, width = dense.shape
    rows, columns = -(-height // dilation), -(-width // dilation)
    grids = dense.new_empty(batch_size, dilation, dilation, rows, columns, channels)
    grids[:, height - (rows - 1) * dilation :, :, -1].zero_()
    grids[:, :, width - (columns - 1) * dilation :, :, -1].zero_()
    for grid_view, dense_view in _pair_views(grids, dense):
        grid_view.copy_(dense_view)
    return grids.flatten(0, 2).permute(0, 3, 1, 2)


def _convolve_subgrids(grids: Tensor, weight: Tensor, dilation: int, template: Tensor) -> Tensor:
    """Convolve `grids`, and interleave the results into the shape of `template`."""
    grids = F.conv2d(grids, weight, padding=1, groups=len(weight))
    dense = torch.empty_like(template, dtype=grids.dtype, memory_format=torch.channels_last)
    grids = grids.permute(0, 2, 3, 1).unflatten(0, (-1, dilation, dilation))
    for grid_view, dense_view in _pair_views(grids, dense):
        dense_view.copy_(grid_view)
    return dense


def _pair_views(grids: Tensor, dense: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield views of the same pixels in both layouts, which avoids a padded intermediate copy."""
    interleaved, pixels = grids.permute(0, 3, 1, 4, 2, 5), dense.permute(0, 2, 3, 1)
    spans = (_split_axis(length, grids.shape[1]) for length in dense.shape[2:])
    for (rows, grid_rows), (columns, grid_columns) in product(*spans):
        block = interleaved[:, *grid_rows, *grid_columns]
        yield block, pixels[:, rows, columns].view(block.shape)


def _split_axis(length: int, dilation: int) -> list[tuple[slice, tuple[slice, slice]]]:
    """Return the full periods and the remainder, as a pixel slice and as (period, phase) slices."""
    periods, remainder = divmod(length, dilation)
    full_span = slice(length - remainder), (slice(periods), slice(dilation))
    remainder_span = slice(length - remainder, length), (slice(periods, None), slice(remainder))
    return [full_span] * bool(periods) + [remainder_span] * bool(remainder)
