"""Execution of the queued runs as Ray Tune trials."""

import logging
from contextlib import nullcontext
from datetime import datetime
from threading import Event
from typing import Any
from unittest import mock

from ray import tune
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.exceptions import OutOfMemoryError, RayActorError
from ray.tune.callback import CallbackList
from ray.tune.schedulers import FIFOScheduler, PopulationBasedTraining, TrialScheduler

from ...trainers.core.errors import FailedError, InputError
from ..storage.run_directory import remove_directory
from .local_ray import set_environment
from .population import PopulationScheduler
from .runtime_env import propagate_environment
from .schedulers import RungScheduler, SameStageASHA, build_named_scheduler
from .searcher import SweepSearcher
from .signals import defer_interrupt
from .trainable import build_trainable
from .trial_queue import TrialQueue
from .tune_objects import NotPersisted, convert_argument_errors

_MAX_FAILURES = 10
_MAX_PENDING_TRIALS = 16
_TUNE_VARIABLES = {
    "TUNE_DISABLE_AUTO_INIT": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    # Only some results contain the objective.
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    # Tune's periodic snapshot serializes every trial, and is never restored.
    "TUNE_GLOBAL_CHECKPOINT_S": str(10**9),
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",
    "RAY_AIR_NEW_OUTPUT": "0",
}


def build_scheduler(queue: TrialQueue) -> TrialScheduler:
    search = queue.runs.plan.search
    with convert_argument_errors("search.scheduler"):
        if search.pbt:
            return PopulationScheduler(queue)
        if search.scheduler is None:
            return RungScheduler(queue, SameStageASHA(queue) if search.asha else FIFOScheduler())
        scheduler = build_named_scheduler(search.scheduler, max_t=search.intervals)
        if isinstance(scheduler, PopulationBasedTraining):
            raise InputError("a PopulationBasedTraining needs `search.pbt: true`")
        return RungScheduler(queue, scheduler)


def run_tuner(
    queue: TrialQueue,
    searcher: SweepSearcher,
    scheduler: TrialScheduler,
    callbacks: list[tune.Callback],
) -> None:
    """Run all trials. Runs resume from their own checkpoints, so Tune's state is never restored."""
    context = queue.context
    # A pending trial's sample is already drawn, so it cannot use results that arrive later.
    max_pending = 1 if queue.runs.plan.is_adaptive else _MAX_PENDING_TRIALS
    pending = {"TUNE_MAX_PENDING_TRIALS_PG": str(max_pending)}
    logger = logging.getLogger("ray.tune")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    remove_directory(context.scratch_directory)
    # A private Ray needs no cleanup: it exits with the sweep, or on a SIGTERM to the whole job.
    needs_cleanup = queue.is_external_cluster or callbacks
    interrupts = defer_interrupt() if needs_cleanup else nullcontext(Event())
    try:
        with (
            set_environment(_TUNE_VARIABLES),
            set_environment(pending, preserve_existing=True),
            propagate_environment(),
            _retry_memory_kills(),
            interrupts as interrupted,
        ):
            tune_config = tune.TuneConfig(
                search_alg=searcher,
                scheduler=scheduler,
                num_samples=-1,
                reuse_actors=True,
                trial_name_creator=lambda trial: trial.config["run"],
                trial_dirname_creator=lambda trial: f"{trial.config['run']}-{trial.trial_id}",
            )
            run_config = _build_run_config(queue, callbacks, interrupted)
            trainable = build_trainable(context)
            tune.Tuner(trainable, tune_config=tune_config, run_config=run_config).fit()
            searcher.report_results()
    except tune.TuneError as error:
        # Trial errors do not raise, so the driver failed: in a callback, or on a full disk.
        reason = str(error).strip().rpartition("\n")[2]
        raise FailedError(f"sweep aborted; rerun the command to resume: {reason}") from error
    finally:
        logger.setLevel(level)
    remove_directory(context.scratch_directory)


def _retry_memory_kills() -> Any:
    """Make Tune retry a trial that Ray's memory monitor kills. By default it aborts the sweep."""
    handle_failure = RayActorManager._actor_task_failed

    def convert_error(manager: Any, tracked_actor_task: Any, exception: Exception) -> None:
        if isinstance(exception, OutOfMemoryError):
            exception = RayActorError(error_msg=str(exception))
        handle_failure(manager, tracked_actor_task, exception)

    return mock.patch.object(RayActorManager, "_actor_task_failed", convert_error)


def _build_run_config(queue: TrialQueue, callbacks: list[tune.Callback], interrupted: Event) -> Any:
    context = queue.context
    storage_path = context.output_directory / "tune" if callbacks else context.scratch_directory
    return tune.RunConfig(
        name=f"{datetime.now():%Y-%m-%d_%H-%M-%S_%f}",
        storage_path=str(storage_path),
        callbacks=[queue, _CallbackProxy(callbacks)],
        stop=_Stopper(queue, interrupted),
        failure_config=tune.FailureConfig(max_failures=_MAX_FAILURES),
        verbose=0,
    )


class _Stopper(NotPersisted, tune.Stopper):
    """A stopper that makes Tune release its actors, which would outlive a `KeyboardInterrupt`."""

    def __init__(self, queue: TrialQueue, interrupted: Event) -> None:
        self.queue = queue
        self.interrupted = interrupted

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.interrupted.is_set() or bool(self.queue.error) or self.queue.is_drained


class _CallbackProxy(NotPersisted, CallbackList):
    """The user's callbacks, excluded from Tune's files because they may contain secrets."""

    def __init__(self, callbacks: list[tune.Callback]) -> None:
        super().__init__(callbacks)
        self.live_trials: set[Any] = set()

    def get_state(self) -> None:
        return None

    def on_trial_start(self, *_: Any, **info: Any) -> None:
        self.live_trials.add(info["trial"])
        super().on_trial_start(**info)

    def on_trial_result(self, *_: Any, **info: Any) -> None:
        result, trial = info["result"], info["trial"]
        # The progress of several seeds would interleave; each rung reports their mean.
        is_seed_progress = "run" in result and len(trial.config["runs"]) > 1
        if is_seed_progress or ("fault" in result and "failure" not in result):
            return
        # Trackers use `training_iteration` as the x axis. Tune's value counts reports instead of
        # steps, and restarts after a failure.
        result["training_iteration"] = result.setdefault("step", trial.last_result.get("step", 0))
        super().on_trial_result(**info)

    def on_trial_complete(self, *_: Any, **info: Any) -> None:
        self.live_trials.discard(info["trial"])
        super().on_trial_complete(**info)

    def on_trial_error(self, *_: Any, **info: Any) -> None:
        self.live_trials.discard(info["trial"])
        super().on_trial_error(**info)

    def on_experiment_end(self, *_: Any, **info: Any) -> None:
        # Without an end event, trackers would show an interrupted trial as running forever.
        for trial in self.live_trials:
            super().on_trial_error(iteration=0, trials=info["trials"], trial=trial)
        super().on_experiment_end(**info)
