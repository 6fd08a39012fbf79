"""The process group of a data-parallel run. Only rank 0 runs the agent, scores and writes."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import distributed
from torch.utils._pytree import tree_map_only

# The other ranks wait in a broadcast while rank 0 scores, or waits for another run's lock.
_COLLECTIVE_TIMEOUT = timedelta(days=7)
# Not `distributed.is_initialized()`: a host program may have a separate process group.
_has_joined = False


@contextmanager
def join_process_group(gpu_index: int | None, **rendezvous: Any) -> Iterator[None]:
    """Make training data-parallel. `rendezvous` has arguments of `init_process_group`."""
    global _has_joined
    if gpu_index is not None:
        torch.cuda.set_device(gpu_index)
    backend = "gloo" if gpu_index is None else "cpu:gloo,cuda:nccl"
    distributed.init_process_group(backend, timeout=_COLLECTIVE_TIMEOUT, **rendezvous)
    _has_joined = True
    try:
        yield
        if not get_rank():
            broadcast_object(None)  # Ends `run_replica`.
    finally:
        _has_joined = False
    # Skipped after an exception: NCCL would wait for the ranks that the launcher must terminate.
    distributed.destroy_process_group()


def is_data_parallel() -> bool:
    return _has_joined


def get_rank() -> int:
    return distributed.get_rank() if _has_joined else 0


def broadcast_object[T](value: T) -> T:
    """Return rank 0's `value`, with tensors in host memory. Uses gloo, so no GPU blocks."""
    if not _has_joined:
        return value
    objects = [tree_map_only(torch.Tensor, torch.Tensor.cpu, value)]
    distributed.broadcast_object_list(objects, 0, device=torch.device("cpu"))
    return objects[0]


def broadcast_action(trainer: Any, includes_state: bool, *action: Any) -> None:
    """On rank 0, make `run_replica` call `train_step(*action)` on its copy of `trainer`."""
    if _has_joined and not get_rank():
        # A `setting_schedule` changes the method's and the optimiser's settings during a run.
        settings = trainer.config.method.model_dump(), trainer.config.optimizer
        replica = includes_state and (type(trainer), *settings, trainer.state_dict())
        broadcast_object((action, replica))
