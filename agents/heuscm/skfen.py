"""SKFEN, HeuSCM's network for extracting key features from a latent state."""

import torch
from torch import Tensor, nn

LATENT_DIM = 32
_MAP_SHAPE = 2, 4, 4
_CHANNELS, _EXPANDED_CHANNELS, _GROUP_COUNT = 8, 16, 4


class Skfen(nn.Module):
    """A residual block on each class's latent as a 2×4×4 map, equivariant to the class order."""

    def __init__(self) -> None:
        super().__init__()
        self.interact = nn.Sequential(
            nn.Conv2d(_MAP_SHAPE[0], _CHANNELS, 1),
            nn.Conv2d(_CHANNELS, _CHANNELS, 5, padding=2, groups=_CHANNELS),
            nn.GELU(),
            nn.Conv2d(_CHANNELS, _EXPANDED_CHANNELS, 1),
        )
        self.fuse = nn.Conv2d(2 * _GROUP_COUNT, _MAP_SHAPE[0], 3, padding=1)

    def forward(self, latents: Tensor) -> Tensor:
        feature_maps = latents.reshape(-1, *_MAP_SHAPE)
        groups = self.interact(feature_maps).unflatten(1, (_GROUP_COUNT, -1))
        pooled = torch.cat([groups.amax(2), groups.mean(2)], 1)
        return (feature_maps + self.fuse(pooled)).view_as(latents)
