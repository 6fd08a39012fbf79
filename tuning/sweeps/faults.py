"""Classification of a trial's exception by what the sweep must do about it."""

import re
from typing import Literal

import torch
from ray.exceptions import RayActorError
from ray.train.v2._internal.exceptions import RayTrainError

from ...trainers.core.storage_client import StorageError
from ..storage.inputs import ChangedInputError
from .trial_spec import UnusableNodeError

Fault = Literal["gpu", "node", "transient", "run"]
"""`gpu`: exclude the GPU. `node`: stop the sweep. `transient`: retry in a new worker, because a
CUDA error corrupts the process's context. `run`: fail the run, because a retry would repeat it."""

_HARDWARE_ERROR = re.compile(r"uncorrectable (ECC|NVLink) error|ECC_UNCORRECTABLE|ECCUncorrectable")
# PyTorch raises these libraries' errors as a plain `RuntimeError`.
_LIBRARY_ERROR = re.compile(
    r"\bNCCL|/gloo/|CUDA (driver )?error|CUBLAS_STATUS_|CUDNN_STATUS_|cuDNN"
)
_TRANSIENT_TYPES = (
    StorageError,
    torch.AcceleratorError,
    torch.distributed.DistError,
    RayActorError,
    RayTrainError,
)


def classify_fault(error: Exception, worker_count: int) -> Fault:
    message = str(error) if isinstance(error, RuntimeError) else ""
    if _HARDWARE_ERROR.search(message):
        # Only a trial that holds the GPU's reservation itself can keep other runs off the GPU.
        return "gpu" if worker_count == 1 else "node"
    if isinstance(error, UnusableNodeError | ChangedInputError):
        return "node"
    is_transient = isinstance(error, _TRANSIENT_TYPES) or _LIBRARY_ERROR.search(message)
    return "transient" if is_transient else "run"
