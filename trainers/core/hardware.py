"""Selection of the device and of its fastest floating-point type."""

import ctypes
import os
import platform
import shutil
import warnings
from dataclasses import dataclass
from typing import Literal

import torch

from .errors import InputError

DeviceName = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "float32", "bfloat16", "float16"]

NO_GPU_REASON = "PyTorch sees no GPU"
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    """The autocast type of the networks. Training in float16 needs loss scaling."""

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"
        return f"{name}, {str(self.dtype).removeprefix('torch.')}"


def select_hardware(device: DeviceName = "auto", precision: Precision = "auto") -> Hardware:
    """Resolve `auto` values without changing process-wide state, which a host program may own."""
    reason = None if device == "cpu" else get_gpu_unavailable_reason()
    if device == "cuda" and reason:
        raise InputError(f"device 'cuda' was requested, but {reason}")
    if device == "cpu" or reason:
        selected_device = torch.device("cpu")
        # Emulated bfloat16 is several times slower than float32.
        fastest_dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    else:
        selected_device = torch.device("cuda", torch.cuda.current_device())
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        fastest_dtype = torch.bfloat16 if has_bfloat16 else torch.float16
    dtype = fastest_dtype if precision == "auto" else getattr(torch, precision)
    return Hardware(selected_device, dtype)


def get_gpu_unavailable_reason() -> str | None:
    """Return the reason why PyTorch cannot use a GPU, or `None` if it can."""
    # An old driver causes a warning; an old GPU causes a warning and then an error.
    with warnings.catch_warnings(action="ignore"):
        if not torch.cuda.is_available():
            driver_reason = _format_incompatibility("this machine's driver")
            return driver_reason if _has_driver() else NO_GPU_REASON
        try:
            torch.ones(1, device="cuda")
        except RuntimeError as error:
            if "no kernel image" not in str(error):
                raise
            return _format_incompatibility(f"the {torch.cuda.get_device_name()}")
    return None


def get_unused_gpu_warning(device: DeviceName) -> str | None:
    """Return a warning if `device` is `auto` and the machine's NVIDIA GPU is unusable."""
    reason = get_gpu_unavailable_reason() if device == "auto" and _has_driver() else None
    return reason and f"The GPU is not used: {reason}"


def configure_training_process(hardware: Hardware) -> None:
    """Set process-wide cuDNN and allocator options for many steps with identical shapes."""
    if hardware.device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    elif platform.libc_ver()[0] == "glibc":
        # Stops glibc from unmapping large tensors, whose pages the next step would fault in again.
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def get_cpu_limit() -> int | None:
    """Return the core count that SLURM or `taskset` allows, or `None` if there is no limit."""
    cpu_count = os.cpu_count() or 1
    limit = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cpu_count
    limit = min(limit, int(os.environ.get("SLURM_CPUS_PER_TASK", limit)))
    return limit if limit < cpu_count else None


def _has_driver() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and shutil.which("nvidia-smi") is not None


def _format_incompatibility(component: str) -> str:
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
    return (
        f"PyTorch {torch.__version__}, built for {build}, cannot use {component}; "
        "install a build that can, from https://pytorch.org/get-started"
    )
