"""Alignment of a reference image's predictions with the target image."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.optical_flow import Raft_Large_Weights, raft_large

from ...core.errors import InputError
from ...models import resize_maps
from ...models.importers.files import load_weights_strictly, read_tensors

_UNALIGNED_CERTAINTY = 0.5
_RAFT_STRIDE, _RAFT_MIN_SIZE = 8, 128
_FLOW_ERROR_SIGMA = 2.0


class Alignment(NamedTuple):
    values: Tensor
    certainty: Tensor
    """(B, 1, H, W), from 0 to 1."""
    in_bounds: Tensor
    """(B, 1, H, W): true where the flow ends inside the reference image."""


def align_identity(images: Tensor, references: Tensor, values: Tensor) -> Alignment:
    ones = torch.ones_like(values[:, :1])
    return Alignment(values, _UNALIGNED_CERTAINTY * ones, ones.bool())


def warp_by_flow(values: Tensor, flow: Tensor) -> tuple[Tensor, Tensor]:
    """Sample `values` (B, C, H, W) at each pixel plus `flow` (x, y); add an in-bounds mask."""
    height, width = values.shape[2:]
    x = (torch.arange(width, device=flow.device) + flow[:, 0] + 0.5) / width
    y = (torch.arange(height, device=flow.device)[:, None] + flow[:, 1] + 0.5) / height
    grid = 2 * torch.stack([x, y], 3) - 1
    warped = F.grid_sample(values, grid, padding_mode="border", align_corners=False)
    return warped, (grid.abs().amax(3) < 1)[:, None]


def align_by_flow(values: Tensor, forward: Tensor, backward: Tensor) -> Alignment:
    """Warp `values` by the `forward` flow. The forward-backward error sets the certainty."""
    flow_error = (forward + warp_by_flow(backward, forward)[0]).square().sum(1, keepdim=True)
    warped, in_bounds = warp_by_flow(values, forward)
    return Alignment(warped, (-flow_error / (2 * _FLOW_ERROR_SIGMA**2)).exp(), in_bounds)


class RaftAligner:
    def __init__(self, weights: str | None, device: torch.device) -> None:
        try:
            with torch.random.fork_rng([]):
                self.raft = raft_large(weights=None if weights else Raft_Large_Weights.DEFAULT)
        except OSError as error:
            raise InputError(
                f"cannot download the RAFT weights ({error}); set method.aligner_weights to a file"
            ) from error
        if weights:
            load_weights_strictly(self.raft, read_tensors(weights), weights)
        self.raft.to(device).eval()

    def __call__(self, images: Tensor, references: Tensor, values: Tensor) -> Alignment:
        size = images.shape[2:]
        input_size = [max(_RAFT_MIN_SIZE, length // _RAFT_STRIDE * _RAFT_STRIDE) for length in size]
        inputs = resize_maps(2 * torch.cat([images, references]) - 1, input_size).contiguous()
        flow = resize_maps(self.raft(inputs, inputs.roll(len(images), 0))[-1], size)
        flow[:, 0] *= size[1] / input_size[1]
        flow[:, 1] *= size[0] / input_size[0]
        return align_by_flow(values, *flow.chunk(2))
