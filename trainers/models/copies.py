"""Network copies that share their unchanged parameters with the original."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .segmenter import Segmenter


def copy_with_overrides(network: Segmenter, overrides: Mapping[str, Tensor]) -> Segmenter:
    """Copy `network` in eval mode with the tensors in `overrides`, sharing other parameters."""
    shared: dict[int, Tensor | nn.Module] = {
        id(value): nn.Parameter(overrides[name], False) if name in overrides else value
        for name, value in network.named_parameters()
    }
    for name, buffer in network.named_buffers():
        shared[id(buffer)] = overrides.get(name, buffer).clone()
    if getattr(network.encoder, "is_immutable", False):
        shared[id(network.encoder)] = network.encoder
    return copy.deepcopy(network, shared).eval()


def copy_for_inference(network: Segmenter) -> Segmenter:
    """Cast the weights to `compute_dtype` once, instead of in every autocast forward pass."""
    if network.compute_dtype == torch.float32:
        return network.eval()
    cast_weights = {
        f"{prefix}.{name}": value.detach().to(network.compute_dtype)
        for prefix, module in network.named_modules()
        if isinstance(module, nn.Conv2d | nn.Linear)
        for name, value in module.named_parameters()
    }
    return copy_with_overrides(network, cast_weights)


def get_trainable_parameters(network: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in network.named_parameters() if value.requires_grad}


def frozen_copy(network: Segmenter) -> Segmenter:
    """Return an eval-mode copy that further training of `network` does not change."""
    parameters = get_trainable_parameters(network).items()
    return copy_with_overrides(network, {key: value.detach().clone() for key, value in parameters})


def copy_with_shared_encoder(network: Segmenter) -> Segmenter:
    """Deep-copy every module of `network` except `encoder`."""
    return copy.deepcopy(network, {id(network.encoder): network.encoder})
