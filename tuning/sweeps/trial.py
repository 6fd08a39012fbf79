"""Execution of one trial of a sweep in a Ray worker."""

import gc
import os
import platform
import re
import time
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

import ray
import torch
from ray import tune

from ...trainers.core.errors import InputError, format_failure_reason
from ...trainers.distributed.process_group import get_rank
from ...trainers.training.networks import clear_model_cache
from ..config.schema import Resources
from ..run.loop import Run
from ..run.replica import run_replica
from ..run.train import execute_run
from ..storage.guards import lock_directory
from ..storage.identity import RunIdentity
from ..storage.run_directory import RunDirectory
from ..storage.working_copy import evict_working_copy
from .faults import classify_fault
from .resources import describe_hardware
from .snapshots import restore_from_donor, save_snapshot
from .trial_spec import SweepContext, load_trial_spec, read_spec

Metrics = dict[str, float]
Report = Callable[[dict[str, Any]], None]

_REPORT_INTERVAL_SECONDS = 2.0
# `tune.report` blocks until the callbacks return, and a tracking server can be slow.
_MAX_REPORTING_TIME_FRACTION = 0.02
# After a driver is killed, its worker holds the run directory's lock for several seconds.
_LOCK_TIMEOUT_SECONDS = 120


def run_trial(settings: dict[str, Any], context: SweepContext) -> None:
    """Advance the trial's runs in turn to each rung, and report their mean metrics there."""
    # Tune fails a trial if the previous trial of this worker takes longer than this to stop.
    os.environ["TUNE_FUNCTION_THREAD_TIMEOUT_S"] = str(_LOCK_TIMEOUT_SECONDS)
    names, reserved = settings["runs"], Resources(**settings["resources"])
    for pause_step in [*read_spec(context, names[0]).rung_steps, None]:
        try:
            results = [_launch_segment(name, pause_step, reserved, context) for name in names]
        except Exception as error:
            fault = classify_fault(error, reserved.workers)
            if not (fault == "run" and context.is_population and pause_step):
                _report_failure(error, fault)
                raise
            # PBT replaces the member with a copy of a better one.
            results = [{"objective": 0.0}]
        keys = set.intersection(*map(set, results))
        metrics = {key: fmean(result[key] for result in results) for key in keys}
        tune.report(metrics | {"step": pause_step or int(metrics.get("step", 0))})


def _report_failure(error: Exception, fault: str) -> None:
    reason = format_failure_reason(error)
    if fault != "run" and not isinstance(error, InputError):
        gpus = "".join(f", GPU {index}" for index in ray.get_gpu_ids())
        reason = f"node {getattr(error, 'node', platform.node())}{gpus}: {reason}"
    tune.report({"failure": reason, "fault": fault})
    # Hold the GPU's reservation. `tune.report` exits this thread when the sweep ends.
    while fault == "gpu":
        time.sleep(1)
        tune.report({"fault": fault})


def _launch_segment(
    name: str, pause_step: int | None, reserved: Resources, context: SweepContext
) -> Metrics:
    segment = partial(_execute_segment, name, pause_step, reserved, context)
    if reserved.workers == 1:
        return segment(tune.report)
    # Importing Ray Train would slow down every other trial.
    from .workers import run_on_workers

    return run_on_workers(segment)


def _execute_segment(
    name: str, pause_step: int | None, reserved: Resources, context: SweepContext, report: Report
) -> Metrics:
    """Execute the run from its last checkpoint to `pause_step`, or to its end if that is None."""
    _release_memory()
    spec, config = load_trial_spec(context, name, reserved)
    if get_rank():
        run_replica(config, context.cache_directory)
        return {}
    identity = RunIdentity.from_stored(spec.identity)
    directory = RunDirectory(context.output_directory / name)
    reporter = _Reporter(name, pause_step, context, describe_hardware(config), report)
    with lock_directory(directory.path, _LOCK_TIMEOUT_SECONDS):
        if not directory.is_finished:
            if context.is_population:
                restore_from_donor(directory, identity, spec.donor)
            cache, on_progress = context.cache_directory, reporter.report_progress
            execute_run(config, directory, cache, on_progress, spec.swept_values, identity)
            if context.is_population and pause_step:
                save_snapshot(directory)
        evict_working_copy(directory.path)
    return reporter.metrics


def _release_memory() -> None:
    """Free the networks, optimizers and graphs of the previous run in this worker."""
    clear_model_cache()
    torch.compiler.reset()
    # The run is in reference cycles, and tensors allocate too few objects to trigger a collection.
    gc.collect()
    torch.cuda.empty_cache()


class _Reporter:
    def __init__(
        self,
        name: str,
        pause_step: int | None,
        context: SweepContext,
        hardware: str,
        report: Report,
    ) -> None:
        self.report = report
        self.labels = {"run": name, "hardware": hardware}
        self.pause_step, self.objective = pause_step, context.objective
        self.metrics: Metrics = {}
        self.next_report_time = 0.0

    def report_progress(self, run: Run, step: int) -> None:
        # Target names are arbitrary, but MLflow rejects most punctuation in metric names.
        metrics = {re.sub(r"[^\w/ -]", "_", k): v for k, v in run.recorder.get_metrics().items()}
        self.metrics = metrics | {"step": step}
        if self.pause_step and step >= self.pause_step:
            run.pause()
            self.metrics["objective"] = self._compute_objective(run)
        elif (start := time.monotonic()) >= self.next_report_time or (
            step in run.config.stage_starts[:-1]
        ):
            self.report(self.metrics | self.labels)
            elapsed = time.monotonic() - start
            interval = max(_REPORT_INTERVAL_SECONDS, elapsed / _MAX_REPORTING_TIME_FRACTION)
            self.next_report_time = start + interval

    def _compute_objective(self, run: Run) -> float:
        functions = {
            "label-free": run.recorder.compute_label_free_score,
            "labelled": run.recorder.compute_labelled_score,
            "oracle": run.recorder.compute_oracle_score,
        }
        return functions[self.objective](run.env.trainer)
