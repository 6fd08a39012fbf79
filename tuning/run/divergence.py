"""Detection of divergence that no loss reveals, such as in the last step of a stage."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ...trainers.core.errors import DivergedError, InputError
from ...trainers.training.loss_meter import NonFiniteLossError
from ...trainers.training.trainer import Trainer

MAX_PROBE_SIZE = 256


@torch.no_grad()
def validate_student(trainer: Trainer) -> None:
    student = trainer.student.eval()
    size = (min(length, MAX_PROBE_SIZE) for length in trainer.config.crop_size)
    gray_image = torch.full((1, 3, *size), 0.5, device=student.mean.device)
    # Finite weights can still be large enough to overflow the logits.
    tensors = student(gray_image).logits, *student.parameters()
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise DivergedError(
            f"the network's output is no longer finite at step {trainer.step}; "
            "lower the learning rate"
        )


@contextmanager
def diagnose_divergence(trainer: Trainer) -> Iterator[None]:
    """Report a diverged student instead of the error that its output causes in other code."""
    try:
        yield
    except NonFiniteLossError, InputError, OSError, MemoryError, torch.OutOfMemoryError:
        raise
    except Exception:
        validate_student(trainer)
        raise
