"""Data-parallel trials on Ray Train. Train's controller imports this module, but needs no torch."""

import os
import platform
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import ray
from ray import train, tune
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution.callback import WorkerGroupCallback
from ray.train.v2._internal.execution.worker_group import DefaultPlacementGroupHandle, WorkerGroup
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.queue import Empty, Queue


def run_on_workers[T](function: Callable[[Callable[[Any], None]], T]) -> T:
    """Call `function(report)` in each bundle of the trial, and return the result of rank 0.

    `report` forwards to `tune.report`. An exception on any rank ends all ranks, and is re-raised.
    """
    bundles = ray.util.get_current_placement_group().bundle_specs  # type: ignore[union-attr]
    os.environ["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] = "0"  # Tune retries a preempted trial.
    reports = Queue(actor_options={"num_cpus": 0})
    with TemporaryDirectory() as directory, ThreadPoolExecutor(1) as pool:
        trainer = _TrialTrainer(
            lambda: _run_rank(function, reports),
            scaling_config=train.ScalingConfig(
                num_workers=len(bundles),
                use_gpu="GPU" in bundles[0],
                resources_per_worker=bundles[0],
            ),
            run_config=train.RunConfig(  # type: ignore[call-arg]
                storage_path=directory, logging_config=train.LoggingConfig("CRITICAL")
            ),
        )
        future = pool.submit(trainer.fit)
        try:
            while not future.done():
                with suppress(Empty):
                    tune.report(reports.get(timeout=0.5))
        finally:
            reports.shutdown(force=True)
    if isinstance(error := future.exception(), train.WorkerGroupError):
        raise next(iter(error.worker_failures.values())) from error
    return future.result().return_value  # type: ignore[attr-defined]


class _TrialTrainer(DataParallelTrainer):
    """Runs in the trial's placement group, so that Tune schedules and frees the workers."""

    def _create_default_callbacks(self) -> list[Any]:
        callbacks = [*super()._create_default_callbacks(), _TrialPlacement()]
        return [c for c in callbacks if not isinstance(c, PlacementGroupCleanerCallback)]


class _TrialPlacement(WorkerGroupCallback):
    def before_worker_group_start(self, _: Any) -> None:
        """Runs in the controller's process. Train has no option for an existing placement group."""
        handle: Any = DefaultPlacementGroupHandle(ray.util.get_current_placement_group())  # type: ignore[arg-type]
        handle.shutdown = lambda: None
        WorkerGroup._create_placement_group = lambda *_: handle  # type: ignore[method-assign]


def _run_rank(function: Callable[[Any], Any], reports: Queue) -> Any:
    import torch

    from ...trainers.distributed.process_group import join_process_group

    def report(metrics: Any) -> None:
        try:
            reports.put(metrics)
        except ray.exceptions.RayActorError:
            raise SystemExit from None  # Tune has stopped the trial.

    # `TorchTrainer` would select the interface by host name, and listen on every interface.
    ip, rank = ray.util.get_node_ip_address(), train.get_context().get_world_rank()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == ip for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    listener = socket.create_server((ip, 0), family=socket.getaddrinfo(ip, 0)[0][0])
    host, port = broadcast_from_rank_zero(listener.getsockname()[:2])
    store = torch.distributed.TCPStore(
        host, port, None, not rank, master_listen_fd=listener.detach()
    )
    # Ray sets CUDA_VISIBLE_DEVICES, so the reserved GPU has index 0.
    gpu_index = 0 if ray.get_gpu_ids() and torch.cuda.is_available() else None
    world_size = train.get_context().get_world_size()
    try:
        with join_process_group(gpu_index, store=store, rank=rank, world_size=world_size):
            return function(report)
    except Exception as error:
        error.node = platform.node()  # type: ignore[attr-defined]
        raise
