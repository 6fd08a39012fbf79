"""Class prototypes: the mean feature of a class's pixels."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def downsample_labels(labels: Tensor, size: Sequence[int]) -> Tensor:
    """Downsample `labels` (B, H, W) to `size` by nearest-neighbor sampling at pixel centers."""
    return F.interpolate(labels[:, None].float(), tuple(size), mode="nearest-exact")[:, 0].long()


def compute_class_sums(values: Tensor, labels: Tensor, class_count: int) -> tuple[Tensor, Tensor]:
    """Return the per-class sums (B, C, D) of `values` (B, D, h, w), and pixel counts (B, C)."""
    class_ids = torch.arange(class_count, device=labels.device)[:, None]
    one_hot = (downsample_labels(labels, values.shape[2:]).flatten(1)[:, None] == class_ids).float()
    return one_hot @ values.flatten(2).mT.float(), one_hot.sum(2)


class RunningMeans:
    """An exponential moving mean per class, weighted by pixels.

    A batch with few pixels of a class has little effect, and an absent class keeps its mean.
    """

    def __init__(
        self, class_count: int, feature_dim: int, decay: float, device: torch.device
    ) -> None:
        self.decay = decay
        self.sums = torch.zeros(class_count, feature_dim, device=device)
        self.counts = torch.zeros(class_count, device=device)

    @property
    def means(self) -> Tensor:
        """The means (C, D), which are zero for a class that has not been observed."""
        return self.sums / self.counts.clamp_min(1e-6)[:, None]

    @property
    def observed_mask(self) -> Tensor:
        return self.counts > 0

    def update(self, values: Tensor, labels: Tensor) -> Tensor:
        """Add a batch, and return its pixel count per class (C,)."""
        sums, counts = compute_class_sums(values, labels, len(self.counts))
        sums, counts = sums.sum(0), counts.sum(0)
        decay = torch.where(counts > 0, self.decay, 1.0)
        self.sums = decay[:, None] * self.sums + sums
        self.counts = decay * self.counts + counts
        return counts

    def state_dict(self) -> dict[str, Tensor]:
        return {"sums": self.sums, "counts": self.counts}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.sums, self.counts = (state[key].to(self.sums.device) for key in ("sums", "counts"))
