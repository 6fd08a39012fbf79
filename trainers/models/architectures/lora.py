"""LoRA (Hu et al., 2022): fine-tuning of a frozen encoder with low-rank adapters."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...core.errors import InputError


class FrozenLinear(nn.Module):
    """A linear layer that caches its 16-bit weights, which autocast would cast in every pass."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self._weight_cache: tuple[tuple[int, int, torch.dtype], Tensor] | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        # A compiled graph can neither read `data_ptr` nor cache a tensor between calls.
        if torch.compiler.is_compiling() or not torch.is_autocast_enabled(inputs.device.type):
            return F.linear(inputs, self.weight, self.bias)
        dtype = torch.get_autocast_dtype(inputs.device.type)
        version = self.weight.data_ptr(), self.weight._version, dtype
        if self._weight_cache is None or self._weight_cache[0] != version:
            self._weight_cache = version, self.weight.to(dtype)
        return F.linear(inputs, self._weight_cache[1], self.bias)


class LoraLinear(FrozenLinear):
    """The layer W·x + b + up·down·x. `up` starts at zero, so the initial output is unchanged."""

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__(layer)
        self.down = nn.Parameter(torch.randn(rank, layer.in_features) / layer.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(layer.out_features, rank))

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs) + F.linear(F.linear(inputs, self.down), self.up)


def add_lora(encoder: nn.Module, rank: int) -> None:
    """Freeze `encoder`, and add an adapter of `rank` to every attention projection."""
    encoder.requires_grad_(False)
    layers = {key: layer for key, layer in encoder.named_modules() if isinstance(layer, nn.Linear)}
    if not any("attn." in name for name in layers):
        raise InputError("`adapter_rank` needs a backbone with attention layers")
    for name, layer in layers.items():
        adapted = LoraLinear(layer, rank) if "attn." in name else FrozenLinear(layer)
        encoder.set_submodule(name, adapted)
