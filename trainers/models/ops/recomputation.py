"""Activation checkpointing for cheap operations on large feature maps."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..norms import freeze_running_stats


def run_with_checkpointing(
    function: Callable[[Tensor], Tensor], inputs: Tensor, module: nn.Module
) -> Tensor:
    """Call `function(inputs)`, which uses the layers of `module` and must not use the RNG.

    A final matrix product is not recomputed, because its gradient needs only its inputs. A GPU
    stores the activations instead, because each additional kernel launch costs time.
    """
    if inputs.is_cuda or not inputs.requires_grad or torch.compiler.is_compiling():
        return function(inputs)
    return checkpoint(
        function,
        inputs,
        use_reentrant=False,
        preserve_rng_state=False,
        context_fn=lambda: (nullcontext(), freeze_running_stats(module)),
    )
