"""The trials of a sweep in the driver, from their specs to the final status of their runs."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ray import tune

from ...trainers.core.errors import FailedError, InputError
from ...trainers.training.source_trainer import compute_source_config_digest
from ..storage.sweep_directory import parse_swept_value
from ..tracking.progress import ProgressDisplay
from .plan import PlannedRun
from .resources import Bundle, compute_worker_bundle, count_fitting_bundles
from .rungs import Rung, compute_rungs
from .sweep_runs import SweepRuns
from .trial_spec import SweepContext, TrialSpec
from .tune_objects import NotPersisted

_COMPONENTS = "model", "method", "retention", "agent"


@dataclass(eq=False)
class TrialState:
    """One run, or under a scheduler all seeds of one setting."""

    name: str
    runs: list[str]
    rungs: list[Rung]
    next_step: int
    """The trial has passed the rungs before this step."""
    schedule: list[dict[str, Any]]
    """The `setting_schedule` of the runs."""
    donors: dict[str, str] = field(default_factory=dict)
    """The PBT run that each run continues from."""
    stop_reason: str = "removed by the scheduler"
    failure_reason: str = "the worker exited repeatedly without an error; check for OOM kills"

    @property
    def remaining_rungs(self) -> list[Rung]:
        return [rung for rung in self.rungs if rung.step >= self.next_step]


class TrialQueue(NotPersisted, tune.Callback):
    def __init__(self, runs: SweepRuns, context: SweepContext) -> None:
        self.runs = runs
        self.context = context
        self.waiting: deque[TrialState] = deque()
        self.active: dict[str, TrialState] = {}
        """The trials that Tune has created and not ended, keyed by trial id."""
        self.queued_names: set[str] = set()
        """The runs of the waiting and the active trials."""
        self.error: Exception | None = None
        """An error that stops the sweep."""
        self.progress = ProgressDisplay(0)
        self._known_names: set[str] = set()
        self._reported_hardware: set[str] = set()
        self._faulty_trial_count = 0
        self.add_runs(runs.runs)
        undrawn_count = runs.remaining_sample_count * runs.plan.runs_per_sample
        self.progress.expected_run_count = len(self.queued_names) + undrawn_count
        # Count finished runs too, so that a resumed sweep keeps its thread counts.
        seeds = runs.plan.grid.get("seed", [0]) if runs.plan.search.uses_scheduler else [0]
        self._trial_count = max(1, (len(runs.runs) + undrawn_count) // len(seeds))

    @property
    def is_drained(self) -> bool:
        return not (self.waiting or self.active or self.runs.remaining_sample_count)

    def set_cluster(self, nodes: Sequence[Bundle], is_external_cluster: bool) -> None:
        """Reject resource requests that no node can meet."""
        self.nodes, self.is_external_cluster = nodes, is_external_cluster
        for run in self.runs.plan.boundary_runs:
            self._compute_resources(run)

    def add_runs(self, names: Iterable[str]) -> None:
        """Queue each run of `names` that is neither done nor was queued before."""
        names = [name for name in names if name not in self._known_names]
        self._known_names.update(names)
        states = [
            state for group in self.runs.list_trials(names) for state in self._plan_trials(group)
        ]
        population_step = max((state.next_step for state in states if state.rungs), default=0)
        counts: Counter[str] = Counter()
        order = {}
        for state in states:
            # A resumed population continues at the first rung that no member has passed.
            state.next_step = population_step if self.context.is_population else state.next_step
            # Interleave the source configs, so that trials do not wait for one source training.
            source = compute_source_config_digest(self.runs.runs[state.runs[0]].config)
            order[state] = counts[source] = counts[source] + 1
            self.queued_names.update(state.runs)
            for name in state.runs:
                self.progress.add_run(name, self.runs.runs[name].config)
        self.waiting += sorted(states, key=order.__getitem__)

    def start_trial(self, trial_id: str) -> dict[str, Any]:
        """Activate the next waiting trial, and return its Tune config."""
        state = self.active[trial_id] = self.waiting.popleft()
        for directory in map(self.runs.directory.get_run_directory, state.runs):
            # Otherwise the run's status would be outdated until a worker starts it.
            directory.output.remove_file(directory.failure_file)
            directory.output.remove_file(directory.stop_file)
        self.write_specs(state)
        run = self.runs.runs[state.runs[0]]
        config = {key: getattr(run.config, key).name for key in _COMPONENTS}
        # Trackers can use numeric values as plot axes.
        config |= {key: parse_swept_value(text) for key, text in run.settings.items()}
        config |= (
            state.schedule[-1]["values"] if self.context.is_population and state.schedule else {}
        )
        seeds = [self.runs.runs[name].config.seed for name in state.runs]
        config |= {"seed": seeds if seeds[1:] else seeds[0], "run": state.name, "runs": state.runs}
        return config | {"resources": self._compute_resources(run)}

    def write_specs(self, state: TrialState) -> None:
        steps = [rung.step for rung in state.remaining_rungs]
        for name in state.runs:
            identity = self.runs.identities[name].to_stored()
            if state.schedule:
                identity["config"] = identity["config"] | {"setting_schedule": state.schedule}
            spec = TrialSpec(identity, self.runs.runs[name].settings, steps, state.donors.get(name))
            spec.write_spec(self.context, name)

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        if not (state := self.active.get(trial.trial_id)):
            return
        if reason := result.get("failure"):
            state.failure_reason = reason
            self._handle_fault(trial, result["fault"], reason)
        if (hardware := result.get("hardware")) and hardware not in self._reported_hardware:
            self._reported_hardware.add(hardware)
            self.progress.console.print(f"Computing on {hardware}")
        if "run" in result and "step" in result:
            self.progress.update_run(result["run"], result["step"])

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self._end_trial(trial, has_failed=False)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self._end_trial(trial, has_failed=True)

    def _plan_trials(self, group: list[str]) -> list[TrialState]:
        runs, search = [self.runs.runs[name] for name in group], self.runs.plan.search
        schedules = (self.runs.identities[name].config.get("setting_schedule") for name in group)
        schedule: list[Any] = next(filter(None, schedules), [])
        unfinished = [name for name in group if self.runs.get_statuses([name]) != {"finished"}]
        if not search.uses_scheduler or unfinished != group:
            # A setting with a finished seed has passed all its rungs.
            return [TrialState(name, [name], [], 0, schedule) for name in unfinished]
        name = runs[0].setting.directory_name if group[1:] else group[0]
        rungs = compute_rungs([run.config for run in runs], search)
        return [TrialState(name, group, rungs, max(map(self.runs.read_step, group)), schedule)]

    def _handle_fault(self, trial: Any, fault: str, reason: str) -> None:
        if fault != "transient":
            trial.max_failures = 0
        if fault == "node":
            self.error = self.error or InputError(reason)
        elif fault == "gpu":
            # The trial keeps its reservation until the sweep ends, so that no run gets that GPU.
            self.progress.console.print(f"Excluding a faulty GPU on {reason}")
            self.waiting.appendleft(self.active.pop(trial.trial_id))
            self._faulty_trial_count += 1
            bundle = trial.placement_group_factory.required_resources
            if count_fitting_bundles(bundle, self.nodes) <= self._faulty_trial_count:
                self.error = InputError(f"no usable GPU remains: {reason}")

    def _end_trial(self, trial: Any, has_failed: bool) -> None:
        if self.error or not (state := self.active.pop(trial.trial_id, None)):
            return
        self.queued_names -= set(state.runs)
        reason = state.failure_reason if has_failed else state.stop_reason
        outcomes = {"finished": "finished", "stopped": "stopped early"}
        for name in state.runs:
            status = self.runs.end_run(name, reason, has_failed)
            self.progress.end_run(name, outcomes.get(status, f"failed: {reason}"))
        if has_failed and self.context.is_population and state.remaining_rungs:
            # The other members would wait at the next rung forever.
            self.error = FailedError(f"{state.name}: {reason}; rerun the command to resume")

    def _compute_resources(self, run: PlannedRun) -> dict[str, float]:
        requested = run.config.resources
        can_autoscale = self.is_external_cluster and requested.autoscaling
        bundle = compute_worker_bundle(run.config, self.nodes, self._trial_count, can_autoscale)
        return {"cpus": bundle["CPU"], "gpus": bundle["GPU"], "workers": requested.workers}
