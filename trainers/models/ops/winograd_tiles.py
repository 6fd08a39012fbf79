"""The transforms of Winograd's F(2×2, 3×3) and F(4×4, 3×3).

A band of pixels has the shape (H, W, C). Its T transformed tiles have the shape (N, T, C), where
N = (size + 2)².
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional as F

# The interpolation points 0, ∞, ±1.5 and ±1/1.5, in homogeneous coordinates. Each point is next to
# its reciprocal. The rounding error is smaller than with the usual integer points.
_POINTS = torch.tensor([[0, 1], [1, 0], [1.5, 1], [1, 1.5], [-1.5, 1], [1, -1.5]]).double()


class Tiling(ABC):
    size: int
    """The edge length of an output tile."""

    def __init__(self, kernel_transform: Tensor, reversed_order: list[int]) -> None:
        """Reversing a 1-D kernel permutes its factors by `reversed_order`."""
        order = torch.tensor(reversed_order)
        self.taps_to_factors = _extend_to_2d(kernel_transform)
        self.rotated_order = (len(order) * order[:, None] + order).flatten()

    @abstractmethod
    def transform_input(self, band: Tensor) -> Tensor:
        """Return the transformed input patches of `band`, which has a margin of one pixel."""

    @abstractmethod
    def transform_output(self, products: Tensor, band: Tensor) -> None:
        """Write the pixels of the tiles' `products` to `band`."""

    @abstractmethod
    def transform_gradient(self, band: Tensor) -> Tensor:
        """Compute the gradient of `transform_output`."""


class _SmallTiling(Tiling):
    """F(2×2, 3×3), whose transforms are additions along one axis at a time."""

    size = 2

    def __init__(self) -> None:
        kernel_transform = torch.tensor([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
        super().__init__(kernel_transform, [3, 1, 2, 0])

    def transform_input(self, band: Tensor) -> Tensor:
        for axis in -2, -3:
            a, b, c, d = band.unfold(axis, 4, 2).unbind(-1)
            band = band.new_empty(4, *a.shape)
            torch.sub(a, c, out=band[0])
            torch.add(b, c, out=band[1])
            torch.sub(c, b, out=band[2])
            torch.sub(b, d, out=band[3])
        return band.view(16, -1, band.shape[-1])

    def transform_output(self, products: Tensor, band: Tensor) -> None:
        products = products.view(4, 4, len(band) // 2, -1, band.shape[-1])
        expanded_rows = products.new_empty(4, len(band), *products.shape[3:])
        for (a, b, c, d), axis, output in (products, -3, expanded_rows), (expanded_rows, -2, band):
            even, odd = output.unfold(axis, 2, 2).unbind(-1)
            torch.add(a, b, out=even).add_(c)
            torch.sub(b, c, out=odd).sub_(d)

    def transform_gradient(self, band: Tensor) -> Tensor:
        for axis in -2, -3:
            even, odd = band.unfold(axis, 2, 2).unbind(-1)
            band = torch.stack([even, even + odd, even - odd, -odd])
        return band.view(16, -1, band.shape[-1])


class _LargeTiling(Tiling):
    """F(4×4, 3×3), whose transforms are sparse matrices."""

    size = 4

    def __init__(self) -> None:
        super().__init__(_build_vandermonde_matrix(3), [1, 0, 3, 2, 5, 4])
        interpolation = _build_vandermonde_matrix(6).inverse().round(decimals=12)
        self._input_transform = _extend_to_2d(interpolation.T)
        self._output_transform = _extend_to_2d(_build_vandermonde_matrix(4).T)

    def transform_input(self, band: Tensor) -> Tensor:
        return self._transform_patches(self._input_transform, band, self.size + 2)

    def transform_output(self, products: Tensor, band: Tensor) -> None:
        indices = torch.arange(products.shape[:2].numel()).view(len(products), -1).T
        tiles = _multiply_sparse(self._output_transform, products.flatten(0, 1), indices)
        pixels = band.view(-1, self.size, band.shape[1] // self.size, self.size, band.shape[2])
        pixels.transpose(1, 2).copy_(tiles.view(pixels.transpose(1, 2).shape))

    def transform_gradient(self, band: Tensor) -> Tensor:
        return self._transform_patches(self._output_transform.T, band, self.size)

    def _transform_patches(self, matrix: Tensor, band: Tensor, patch_size: int) -> Tensor:
        grid = torch.arange(band.shape[:2].numel()).view(band.shape[:2])
        patches = grid.unfold(0, patch_size, self.size).unfold(1, patch_size, self.size)
        indices = patches.reshape(-1, patch_size**2)
        return _multiply_sparse(matrix, band.flatten(0, 1).contiguous(), indices).transpose(0, 1)


def _multiply_sparse(matrix: Tensor, rows: Tensor, indices: Tensor) -> Tensor:
    """Compute `matrix @ rows[indices]` in one kernel, which skips the zeros of `matrix`."""
    is_nonzero = matrix != 0
    counts = is_nonzero.sum(1).repeat(len(indices))
    sums = F.embedding_bag(
        indices.index_select(1, is_nonzero.nonzero()[:, 1]).flatten(),
        rows.detach(),
        counts.cumsum(0) - counts,
        mode="sum",
        per_sample_weights=matrix[is_nonzero].repeat(len(indices)),
    )
    return sums.view(len(indices), len(matrix), -1)


def _build_vandermonde_matrix(coefficient_count: int) -> Tensor:
    """Return the matrix that evaluates a polynomial's coefficients at `_POINTS`."""
    powers = torch.arange(coefficient_count)
    return _POINTS[:, :1] ** powers * _POINTS[:, 1:] ** powers.flip(0)


def _extend_to_2d(transform: Tensor) -> Tensor:
    return torch.kron(transform.contiguous(), transform.contiguous()).float()


_SMALL_TILING, _LARGE_TILING = _SmallTiling(), _LargeTiling()


def get_tiling(dtype: torch.dtype) -> Tiling:
    return _LARGE_TILING if dtype == torch.float32 else _SMALL_TILING
