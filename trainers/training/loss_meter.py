"""Mean losses over several steps, without a device synchronisation per step."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from ..core.errors import DivergedError


class NonFiniteLossError(DivergedError):
    """A training loss is NaN or infinite."""


class LossMeter:
    def __init__(self) -> None:
        self._losses: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, losses: Mapping[str, Tensor]) -> None:
        for name, loss in losses.items():
            self._losses[name].append(loss)

    def compute_means(self) -> dict[str, float]:
        """Return the mean of each loss. Raise `NonFiniteLossError` if a mean is not finite."""
        means = {name: torch.stack(values).mean().item() for name, values in self._losses.items()}
        for name, mean in means.items():
            if not math.isfinite(mean):
                raise NonFiniteLossError(f"the {name} loss is {mean}; try a lower learning rate")
        return means
