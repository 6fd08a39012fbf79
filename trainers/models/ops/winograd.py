"""A 3×3 convolution for CPUs, by Winograd's algorithm (Lavin and Gray, 2016).

PyTorch's CPU kernels lack the algorithm. An output pixel takes 2.25 multiplications instead of 9 in
float32, with 4×4 tiles. In 16 bits it takes 4, because only 2×2 tiles have a small rounding error.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .winograd_tiles import Tiling, get_tiling

# Large enough for an efficient matrix product, and small enough for the CPU cache.
_TILES_PER_CHUNK = 512


class WinogradConv(nn.Conv2d):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, padding=1, bias=False)

    def forward(self, inputs: Tensor) -> Tensor:
        height, width = inputs.shape[2:]
        # On small inputs, transforming the weights costs more than it saves.
        if torch.compiler.is_compiling() or not inputs.is_cpu or height * width < _TILES_PER_CHUNK:
            return super().forward(inputs)
        tile_size = get_tiling(inputs.dtype).size
        margins = 0, -width % tile_size, 0, -height % tile_size
        padded = F.pad(inputs, margins) if any(margins) else inputs
        with torch.autocast("cpu", enabled=False):
            pixels = _WinogradConvolution.apply(padded.permute(0, 2, 3, 1), self.weight)
        return pixels.permute(0, 3, 1, 2)[..., :height, :width]


class _WinogradConvolution(torch.autograd.Function):
    """The convolution of (B, H, W, C) pixels. Autograd would save the larger transformed tiles."""

    @staticmethod
    def forward(context: Any, pixels: Tensor, weight: Tensor) -> Tensor:
        tiling, taps = get_tiling(pixels.dtype), weight.permute(0, 2, 3, 1).flatten(1, 2)
        transform = tiling.taps_to_factors.to(taps)
        factors = pixels.new_empty(len(transform), *weight.shape[:2])
        factors.transpose(0, 1).copy_(transform.expand(len(taps), -1, -1) @ taps)
        context.save_for_backward(pixels, factors)
        return _convolve_tiles(pixels, factors.mT, tiling)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        pixels, factors = context.saved_tensors
        tiling = get_tiling(pixels.dtype)
        with torch.autocast("cpu", enabled=False):
            factor_gradient = torch.zeros_like(factors, dtype=torch.float32)
            for image, rows in _split_bands(pixels, tiling):
                product_gradient = tiling.transform_gradient(gradient[image, rows]).mT
                tiles = tiling.transform_input(_pad_band(pixels[image], rows))
                if tiles.dtype == factor_gradient.dtype:
                    factor_gradient.baddbmm_(product_gradient, tiles)
                else:
                    factor_gradient += product_gradient @ tiles
            tap_gradient = tiling.taps_to_factors.T @ factor_gradient.flatten(1)
            weight_gradient = tap_gradient.view(3, 3, *factors.shape[1:]).permute(2, 3, 0, 1)
            return _convolve_tiles(gradient, factors[tiling.rotated_order], tiling), weight_gradient


def _convolve_tiles(pixels: Tensor, factors: Tensor, tiling: Tiling) -> Tensor:
    result = pixels.new_empty(*pixels.shape[:3], factors.shape[2])
    for image, rows in _split_bands(pixels, tiling):
        tiles = tiling.transform_input(_pad_band(pixels[image], rows))
        tiling.transform_output(tiles @ factors, result[image, rows])
    return result


def _split_bands(pixels: Tensor, tiling: Tiling) -> Iterator[tuple[int, slice]]:
    batch_size, height, width = pixels.shape[:3]
    rows = tiling.size * max(1, tiling.size * _TILES_PER_CHUNK // width)
    return product(range(batch_size), (slice(top, top + rows) for top in range(0, height, rows)))


def _pad_band(image: Tensor, rows: slice) -> Tensor:
    """Return `rows` of `image` (H, W, C) with a margin of one pixel, which is zero outside it."""
    margins = 0, 0, 1, 1, int(rows.start == 0), int(rows.stop >= len(image))
    return F.pad(image[max(0, rows.start - 1) : rows.stop + 1], margins)
