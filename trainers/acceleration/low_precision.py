"""Half-precision copies of the float32 master weights, refreshed once per step.

Autocast alone launches one cast per weight in every pass, and another for the gradient.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..models import Segmenter
from .patching import AttributePatch


class LowPrecisionWeights:
    def __init__(self, networks: Sequence[Segmenter], dtype: torch.dtype) -> None:
        self.patches: list[AttributePatch] = []
        self._copies: dict[Tensor, Tensor] = {}
        for layer in nn.ModuleList(networks).modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                for name, master in layer.named_parameters(recurse=False):
                    if master.dtype != dtype:
                        copy = nn.Parameter(master.detach().to(dtype), master.requires_grad)
                        copy = self._copies.setdefault(master, copy)  # type: ignore[assignment]
                        self.patches.append(AttributePatch(layer._parameters, name, copy))

    @torch.no_grad()
    def copy_master_weights(self) -> None:
        if self._copies:
            torch._foreach_copy_(list(self._copies.values()), list(self._copies))
        for copy in self._copies.values():
            copy.grad = None

    @torch.no_grad()
    def accumulate_master_gradients(self, overwrite: bool) -> None:
        """Move the copies' gradients to the master weights: replace if `overwrite`, else add."""
        pairs = [(master, copy) for master, copy in self._copies.items() if copy.grad is not None]
        if pairs:
            update = torch._foreach_copy_ if overwrite else torch._foreach_add_
            update([master.grad for master, _ in pairs], [copy.grad for _, copy in pairs])  # type: ignore[misc]
        for _, copy in pairs:
            copy.grad = None
