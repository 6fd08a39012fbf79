"""The scheduler that Tune calls, which wraps ASHA or the scheduler that the config names."""

from functools import partial
from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, TrialScheduler

from ...trainers.core.errors import InputError
from .rungs import Rung
from .trial_queue import TrialQueue
from .tune_objects import NotPersisted, build_tune_object


def build_named_scheduler(entry: Any, **defaults: Any) -> Any:
    scheduler = build_tune_object(
        entry, TrialScheduler, [], time_attr="training_iteration", **defaults
    )
    scheduler.set_search_properties("objective", "max")
    if scheduler.metric != "objective":
        raise InputError("omit `metric` and `mode`; `search.objective` is maximized")
    return scheduler


class RungScheduler(NotPersisted, FIFOScheduler):
    """Passes to `scheduler` only the trials that have rungs, and only their results at rungs."""

    def __init__(self, queue: TrialQueue, scheduler: Any) -> None:
        super().__init__()
        self.queue, self.scheduler = queue, scheduler
        self.results: dict[Any, dict[str, Any]] = {}
        """The latest result of each trial that `scheduler` currently has."""

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        # Tune adds a trial again when it retries the trial.
        state = self.queue.active.get(trial.trial_id)
        if state and state.remaining_rungs and trial not in self.results:
            self.results[trial] = {}
            self.scheduler.on_trial_add(_ControllerView(tune_controller, self.results), trial)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if result.get("fault") == "gpu":
            self._remove_trial(tune_controller, trial, self.scheduler.on_trial_error)
        if trial not in self.results or "objective" not in result:
            return self.CONTINUE
        state = self.queue.active[trial.trial_id]
        rung, value = state.remaining_rungs[0], result["objective"]
        objective = self.queue.context.objective
        state.stop_reason = f"{objective} score {value:.1f} was below the cutoff at {rung.name}"
        state.next_step, state.donors = rung.step + 1, {}
        self.queue.write_specs(state)
        # The other metrics are omitted, because most of them read target labels.
        self.results[trial] = {key: result[key] for key in ("objective", "step", "time_total_s")}
        self.results[trial]["training_iteration"] = self._get_iteration(rung)
        view = _ControllerView(tune_controller, self.results)
        return self.scheduler.on_trial_result(view, trial, self.results[trial])

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        notify = partial(self.scheduler.on_trial_complete, result=self.results.get(trial))
        self._remove_trial(tune_controller, trial, notify)

    def on_trial_remove(self, tune_controller: Any, trial: Any) -> None:
        self._remove_trial(tune_controller, trial, self.scheduler.on_trial_remove)

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        if not trial.should_recover():
            self._remove_trial(tune_controller, trial, self.scheduler.on_trial_error)

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        # Without a choice, Tune gives an idle worker to an arbitrary pending trial.
        others = (trial for trial in tune_controller.get_trials() if trial not in self.results)
        chosen = self.scheduler.choose_trial_to_run(_ControllerView(tune_controller, self.results))
        return chosen or next((trial for trial in others if trial.status == trial.PENDING), None)

    def _get_iteration(self, rung: Rung) -> int:
        return rung.iteration

    def _remove_trial(self, tune_controller: Any, trial: Any, notify: Any) -> None:
        if self.results.pop(trial, None) is not None:
            notify(_ControllerView(tune_controller, self.results), trial)


class _ControllerView:
    """Tune's controller, restricted to `trials`."""

    search_alg = None
    """Tune's PBT rejects any searcher, including one that only lists the population."""

    def __init__(self, controller: Any, trials: dict[Any, Any]) -> None:
        self._controller = controller
        self.get_trials = self.get_live_trials = lambda: list(trials)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._controller, name)


class SameStageASHA(FIFOScheduler):
    """One `ASHAScheduler` for each sequence of rungs, restored from the sweep's manifest."""

    def __init__(self, queue: TrialQueue) -> None:
        super().__init__()
        self.queue, self.directory = queue, queue.runs.directory
        self.schedulers: dict[tuple[Rung, ...], ASHAScheduler] = {}

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        state, stored = self.queue.active[trial.trial_id], self.directory.manifest.rungs
        if (rungs := tuple(state.rungs)) not in self.schedulers:
            reduction = self.queue.runs.plan.search.reduction
            self.schedulers[rungs] = ASHAScheduler(
                metric="objective", mode="max", max_t=reduction**4, reduction_factor=reduction
            )
            for rung in rungs:
                for name, value in stored.get(rung.name, {}).items():
                    self._report_value(rungs, rung, name, value)
        (rung,) = (rung for rung in rungs if rung.step == result["step"])
        stored.setdefault(rung.name, {})[state.name] = result["objective"]
        self.directory.save_manifest()
        return self._report_value(rungs, rung, state.name, result["objective"])

    def _report_value(self, rungs: tuple[Rung, ...], rung: Rung, name: str, value: float) -> str:
        # ASHA reads only `trial_id`, and a setting's name is the same in every command.
        scheduler: Any = self.schedulers[rungs]
        scheduler.on_trial_add(None, trial := SimpleNamespace(trial_id=name))
        result = {"training_iteration": rung.iteration, "objective": value}
        return scheduler.on_trial_result(None, trial, result)
