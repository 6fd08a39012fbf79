"""Random number generators derived from a seed key, such as (seed, stage, step, purpose).

A generator depends only on its key. Checkpoints therefore need no RNG state, and runs that differ
in one component still get the same crops, jitter and masks.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from .settings import compute_digest


def make_rng(*seed_key: int | str) -> np.random.Generator:
    return np.random.default_rng(int(compute_digest(*seed_key), 16))


@contextmanager
def seed_torch_rng(*seed_key: int | str, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generator, which initializers and dropout use, and restore it on exit."""
    seed = int(make_rng(*seed_key).integers(2**63))
    gpus = [device] if device and device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield
