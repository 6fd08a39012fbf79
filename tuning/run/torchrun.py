"""One run in the processes that `torchrun` starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ...trainers.core.errors import InputError
from ...trainers.distributed.process_group import broadcast_object, get_rank, join_process_group
from ..config import RunConfig
from ..storage.identity import compute_identity
from ..storage.inputs import Fingerprinter
from ..storage.run_directory import load_digest_cache


@contextmanager
def join_torchrun(config: RunConfig, output_directory: Path) -> Iterator[RunConfig]:
    """Join `torchrun`'s ranks, if any, and yield `config` once it is verified against rank 0's."""
    requested = config.resources.workers
    world_size = int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1
    if requested not in (1, world_size):
        raise InputError(
            f"resources.workers is {requested}, but the process count is {world_size}. Use "
            f"`torchrun --nproc-per-node {requested} -m squall.tuning train` or `squall sweep`"
        )
    if world_size == 1:
        yield config
        return
    config.validate_batch_sizes(world_size)
    # `select_hardware` would allocate on GPU 0, because no device has been set yet.
    gpu_count = 0 if config.apply_gpu_reservation().device == "cpu" else torch.cuda.device_count()
    if 0 < gpu_count < int(os.environ["LOCAL_WORLD_SIZE"]):
        raise InputError(f"--nproc-per-node exceeds this node's GPU count of {gpu_count}")
    with join_process_group(int(os.environ["LOCAL_RANK"]) if gpu_count else None):
        load_digest_cache(output_directory)
        identity = compute_identity(config, fingerprinter := Fingerprinter())
        if changes := identity.compute_changes(broadcast_object(identity)):
            raise InputError(f"rank {get_rank()} differs from rank 0 in {', '.join(changes)}")
        # Rank 0 must write nothing until every rank has passed the comparison.
        torch.distributed.all_reduce(torch.zeros(1))
        yield fingerprinter.pin_revisions(config)
