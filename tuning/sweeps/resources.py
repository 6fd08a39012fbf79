"""Allocation of CPUs and GPUs to runs, and application of the allocation in a worker."""

import logging
import math
import re
import subprocess
import sys
from collections.abc import Sequence

import torch

from ...trainers.core import hardware
from ...trainers.core.errors import InputError
from ..config import RunConfig
from ..config.schema import Resources

Bundle = dict[str, float]
"""The resources of a node or of one worker, keyed by Ray's names `CPU` and `GPU`."""

_APPLE_CHIP = re.compile(r"accelerator_type:M\d(-\w+)?")

logger = logging.getLogger(__name__)


def count_local_gpus() -> int:
    """Count the GPUs that PyTorch can use, and log a warning if a GPU is unusable."""
    if torch.cuda.is_available():
        # Probe in a subprocess, because a CUDA context holds GPU memory until its process exits.
        probe = hardware.get_gpu_unavailable_reason.__name__
        code = f"from {hardware.__name__} import {probe}; print(end={probe}() or '')"
        reason = subprocess.run([sys.executable, "-c", code], capture_output=True).stdout.decode()
    else:
        reason = hardware.get_gpu_unavailable_reason() or ""
    if reason not in ("", hardware.NO_GPU_REASON):
        logger.warning("The GPU is not used: %s", reason)
    return 0 if reason else torch.cuda.device_count()


def get_usable_resources(node: Bundle) -> Bundle:
    """Return the resources of `node` without any Apple GPU, which Squall does not train on."""
    return node | {"GPU": 0} if any(map(_APPLE_CHIP.fullmatch, node)) else node


def compute_worker_bundle(
    config: RunConfig, nodes: Sequence[Bundle], run_count: int, can_autoscale: bool
) -> Bundle:
    """Compute one worker's resources: by default one GPU, if any, and an equal part of the CPUs."""
    cpus, gpus, workers = config.resources.cpus, config.resources.gpus, config.resources.workers
    if gpus is None:
        has_gpus = any(node.get("GPU") for node in nodes)
        if config.device == "auto" and can_autoscale and not has_gpus:
            raise InputError(
                "resources.gpus: set 1 or 0; no node has a GPU now, but autoscaling may add one"
            )
        gpus = float(config.device == "cuda" or (config.device == "auto" and has_gpus))
    if workers > 1 and 0 < gpus < 1:
        raise InputError("resources.gpus: the workers of one run need a whole GPU each")
    minimum = {"CPU": cpus or 1, "GPU": gpus}
    if count_fitting_bundles(minimum, nodes) < workers and not can_autoscale:
        raise _make_capacity_error(minimum, workers, nodes)
    if cpus is None:
        fitting = [node for node in nodes if count_fitting_bundles(minimum, [node])]
        # Whole runs are distributed over the nodes, so that a run's workers fit on one node.
        per_node = workers * math.ceil(run_count / max(1, len(fitting)))
        cpus = min((_compute_cores_per_worker(node, gpus, per_node) for node in fitting), default=1)
    return {"CPU": cpus, "GPU": gpus}


def count_fitting_bundles(bundle: Bundle, nodes: Sequence[Bundle]) -> int:
    required = [(key, amount) for key, amount in bundle.items() if amount]
    return sum(min(int(node.get(key, 0) / amount) for key, amount in required) for node in nodes)


def apply_reserved_resources(config: RunConfig, reserved: Resources) -> RunConfig:
    """Set the worker's thread count, and return `config` restricted to the `reserved` resources."""
    if reserved.gpus and (unavailable_reason := hardware.get_gpu_unavailable_reason()):
        raise InputError(f"Ray reserved a GPU, but {unavailable_reason} (or set resources.gpus=0)")
    torch.set_num_threads(reserved.cpus or 1)
    return config.model_copy(update={"resources": reserved}).apply_gpu_reservation()


def describe_hardware(config: RunConfig) -> str:
    selected = hardware.select_hardware(config.device, config.precision)
    workers = f", {config.resources.workers} workers" if config.resources.workers > 1 else ""
    return f"{selected}, {torch.get_num_threads()} threads{workers}"


def _compute_cores_per_worker(node: Bundle, gpus: float, workers: int) -> int:
    concurrent_count = min(workers, int(node["GPU"] / gpus)) if gpus else workers
    return max(1, int(node["CPU"]) // concurrent_count)


def _make_capacity_error(minimum: Bundle, workers: int, nodes: Sequence[Bundle]) -> InputError:
    required = f"{minimum['CPU']} CPUs and {minimum['GPU']:g} GPUs"
    if workers == 1:
        cpus, gpus = (max(node.get(key, 0) for node in nodes) for key in ("CPU", "GPU"))
        shortfall = f"on one node, but the maximum on any node is {cpus:g} CPUs and {gpus:g} GPUs"
    else:
        capacity = count_fitting_bundles(minimum, nodes)
        shortfall = f"for each of {workers} workers, but the cluster has capacity for {capacity}"
    return InputError(
        f"resources: a run needs {required} {shortfall} "
        "(on an autoscaling cluster, set resources.autoscaling=true)"
    )
