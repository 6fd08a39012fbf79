"""Bilinear upsampling with a CPU backward pass that is faster than PyTorch's for many channels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..segmenter import resize_maps


def upsample_maps(inputs: Tensor, size: Sequence[int]) -> Tensor:
    """Resize like `resize_maps`. On a CPU, the gradient is one matrix product per axis."""
    if inputs.is_cuda or not inputs.requires_grad or torch.compiler.is_compiling():
        # On a GPU, autocast upsamples in float32.
        return resize_maps(inputs, size).to(inputs.dtype)
    return inputs if inputs.shape[2:] == tuple(size) else _Upsample.apply(inputs, size)


class _Upsample(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, size: Sequence[int]) -> Tensor:
        context.size = inputs.shape[2:]
        return resize_maps(inputs, size)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        vertical, horizontal = (
            F.interpolate(torch.eye(in_size)[None], out_size, mode="linear")[0].to(gradient.dtype)
            for in_size, out_size in zip(context.size, gradient.shape[2:], strict=True)
        )
        pixels = gradient.permute(0, 2, 3, 1)
        rows = vertical.expand(len(pixels), -1, -1).bmm(pixels.flatten(2))
        rows = rows.view(-1, *pixels.shape[2:])
        input_gradient = horizontal.expand(len(rows), -1, -1).bmm(rows)
        return input_gradient.unflatten(0, (len(pixels), -1)).permute(0, 3, 1, 2), None
