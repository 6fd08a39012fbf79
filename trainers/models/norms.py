"""Access to BatchNorm statistics, which hold much of a network's domain-specific state."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .copies import copy_with_overrides
from .segmenter import Segmenter


def get_batch_norms(network: nn.Module) -> list[_BatchNorm]:
    return [module for module in network.modules() if isinstance(module, _BatchNorm)]


def use_batch_statistics(network: nn.Module) -> None:
    """Disable dropout, while BatchNorm uses batch statistics and updates its running ones."""
    network.eval()
    for norm in get_batch_norms(network):
        norm.train()


@contextmanager
def freeze_running_stats(network: nn.Module) -> Iterator[None]:
    """Prevent forward passes in this context from updating the running statistics."""
    saved = [(norm, norm.momentum, norm.num_batches_tracked) for norm in get_batch_norms(network)]
    for norm, _, _ in saved:
        norm.momentum, norm.num_batches_tracked = 0.0, None
    try:
        yield
    finally:
        for norm, momentum, batch_count in saved:
            norm.momentum, norm.num_batches_tracked = momentum, batch_count


def copy_running_stats(network: nn.Module) -> dict[str, Tensor]:
    """Return clones of the running means and variances, by buffer name."""
    suffixes = "running_mean", "running_var"
    return {
        name: value.clone() for name, value in network.named_buffers() if name.endswith(suffixes)
    }


@torch.no_grad()
def compute_running_stats(network: Segmenter, batches: Iterable[Tensor]) -> dict[str, Tensor]:
    """Return the BatchNorm statistics averaged over `batches`, without modifying `network`."""
    if not (norms := get_batch_norms(network := copy_with_overrides(network, {}))):
        return {}
    use_batch_statistics(network)
    for batch_count, images in enumerate(batches, 1):
        for norm in norms:
            norm.momentum = 1 / batch_count
        network(images)
    return copy_running_stats(network)
