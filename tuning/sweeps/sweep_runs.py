"""The runs of a sweep: the plan, reconciled with the sweep directory."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from ...trainers.core.errors import InputError
from ..config import RunConfig
from ..config.key_paths import copy_nodes
from ..config.setting_schedule import SettingChange
from ..storage.guards import validate_run_directory, validate_unchanged
from ..storage.identity import ContentDigest, RunIdentity, compute_identity
from ..storage.inputs import Fingerprinter
from ..storage.run_directory import RunDirectory
from ..storage.sweep_directory import SweepDirectory
from ..storage.working_copy import fetch_changes, publish_changes
from ..tracking.hparams import record_status
from .plan import PlannedRun, SweepPlan
from .search import OBJECTIVE_KEYS
from .stored_runs import StoredRuns


class SweepRuns:
    """The constructor rejects a changed config or input before any write."""

    def __init__(self, plan: SweepPlan, directory: SweepDirectory) -> None:
        self.plan = plan
        self.directory = directory
        self.runs: dict[str, PlannedRun] = {}
        self.identities: dict[str, RunIdentity] = {}
        self.sample_count = plan.sample_count
        self._fingerprinter = Fingerprinter()
        self._names_by_key: dict[str, str] = {}
        self._stored = StoredRuns(directory)
        self._used_names = {name.casefold() for name in self._stored.identities}
        manifest = directory.manifest
        self._update_manifest()
        planned = {run.label: self._compute_identity(run.config) for run in plan.boundary_runs}
        retained = self._stored.select_comparable(planned, manifest.keys)
        manifest.runs = {name: manifest.runs[name] for name in retained}
        samples = manifest.samples if plan.is_adaptive else plan.draw_random_samples()
        self.initial_samples = [(sample, self.add_sample(sample)) for sample in samples]

    @property
    def remaining_sample_count(self) -> int:
        drawn_count = len(self.directory.manifest.samples)
        return max(0, self.sample_count - drawn_count) if self.plan.is_adaptive else 0

    @property
    def is_complete(self) -> bool:
        return not self.remaining_sample_count and not self.list_trials(self.runs)

    def add_sample(self, sample: dict[str, Any]) -> list[str]:
        """Add the runs of `sample` that are new, and return the names of all its runs."""
        names = []
        for run in self.plan.expand_runs(sample):
            if self.plan.search.pbt and (schedule := self._stored.find_schedule(run.settings)):
                changes = {"setting_schedule": tuple(map(SettingChange.model_validate, schedule))}
                run = replace(run, config=run.config.model_copy(update=changes))
            identity = self._compute_identity(run.config)
            name = self._names_by_key.get(identity.key) or self._stored.find_name(identity)
            name = self._names_by_key[identity.key] = name or self._allocate_name(run, identity)
            names.append(name)
            if name not in self.runs:
                self.runs[name], self.identities[name] = run, identity
                self.directory.manifest.runs[name] = run.settings
                directory = self.directory.get_run_directory(name)
                if name not in self._stored.identities or not directory.is_finished:
                    validate_run_directory(directory, identity)
        return names

    def list_trials(self, names: Iterable[str]) -> list[list[str]]:
        """Group the runs that are still to be executed into trials, with their finished seeds."""
        return [
            group
            for group in self._group_runs(names)
            if not self._find_stop_reason(group) and self.get_statuses(group) != {"finished"}
        ]

    def get_statuses(self, names: Iterable[str]) -> set[str]:
        return {self.directory.get_run_directory(name).status for name in names}

    def read_step(self, name: str) -> int:
        return (self.directory.get_run_directory(name).read_results() or {}).get("step", 0)

    def read_objective(self, names: list[str]) -> float | None:
        """Return the mean final objective of the runs, or None unless all have finished."""
        if self.get_statuses(names) != {"finished"}:
            return None
        results = (self.directory.get_run_directory(name).read_results() or {} for name in names)
        return fmean(result[OBJECTIVE_KEYS[self.plan.search.objective]] for result in results)

    def end_run(self, name: str, reason: str, has_failed: bool = False) -> str:
        """Mark the run as failed or stopped, unless it has finished, and return its status."""
        run = self.directory.get_run_directory(name)
        fetch_changes(run.path)
        if has_failed and run.status in ("waiting", "unfinished"):
            run.write_failure(reason)
        elif not has_failed and not run.is_finished:
            run.output.write_file(run.stop_file, reason)
        record_status(run)
        publish_changes(run.path)
        return run.status

    def save_state(self) -> None:
        self.directory.save_manifest()
        # The data may have moved, and `squall eval` reads its paths from each run's record.
        for name, stored in self._stored.identities.items():
            if stored.has_fingerprints and (current := self.identities.get(name, stored)) != stored:
                self.directory.get_run_directory(name).write_record(current.to_stored())
        publish_changes(self.directory.path)
        # A seed that is added to a stopped setting is stopped too.
        for group in self._group_runs(self.runs):
            if (reason := self._find_stop_reason(group)) and self.get_statuses(group) - {"stopped"}:
                for name in group:
                    self.end_run(name, reason)

    def _group_runs(self, names: Iterable[str]) -> list[list[str]]:
        """Group the seeds of each setting if a scheduler compares settings."""
        groups, uses_scheduler = defaultdict(list), self.plan.search.uses_scheduler
        for name in names:
            groups[self.runs[name].setting.label if uses_scheduler else name].append(name)
        return list(groups.values())

    def _find_stop_reason(self, group: list[str]) -> str | None:
        if not self.plan.search.uses_scheduler or "finished" in self.get_statuses(group):
            return None
        runs = map(self.directory.get_run_directory, group)
        return next((run.read_reason() for run in runs if run.status == "stopped"), None)

    def _allocate_name(self, run: PlannedRun, identity: RunIdentity) -> str:
        name = run.directory_name
        if name.casefold() in self._used_names:
            name += f"-{identity.key[:6]}"
        self._used_names.add(name.casefold())
        return name

    def _compute_identity(self, config: RunConfig) -> RunIdentity:
        return compute_identity(config, self._fingerprinter)

    def _update_manifest(self) -> None:
        plan, manifest = self.plan, self.directory.manifest
        if RunDirectory(self.directory.path).contains_run:
            raise InputError(f"{self.directory.path} contains a single run; choose another --out")
        manifest.keys = list(dict.fromkeys([*manifest.keys, *plan.keys]))
        base = RunIdentity.from_config(plan.base, {})
        # The base config's files need not exist if the sweep overrides their paths.
        with suppress(InputError):
            base = self._compute_identity(plan.base)
        if manifest.base:
            stored = RunIdentity.from_stored(manifest.identity or manifest.base)
            self._validate_same_sweep(base, stored)
        # A format-1 sweep remains identified by its paths, like its runs.
        if manifest.identity or not manifest.base:
            manifest.base, manifest.identity = base.config, base.to_stored()
        manifest.sweep = copy_nodes(plan.raw_config.get("sweep") or {}, _describe_object)
        manifest.search = copy_nodes(plan.raw_config.get("search") or {}, _describe_object)
        manifest.selects = manifest.selects or plan.is_adaptive or plan.search.uses_scheduler
        manifest.objective = plan.search.objective
        if manifest.samples:
            from .space import contains_sample

            manifest.samples = [s for s in manifest.samples if contains_sample(plan.ranges, s)]

    def _validate_same_sweep(self, base: RunIdentity, stored: RunIdentity) -> None:
        manifest, has_scores = self.directory.manifest, bool(self._stored.non_failed_runs)
        swept_prefixes = tuple(f"{key}." for key in manifest.keys)
        changes = {
            key: change
            for key, change in base.compute_changes(stored).items()
            if not f"{key}.".startswith(swept_prefixes)
            and (has_scores or not isinstance(change[0], ContentDigest))
        }
        # Otherwise runs that were selected by target labels could be reported as label-free.
        if manifest.selects and manifest.objective != self.plan.search.objective:
            changes["search.objective"] = manifest.objective, self.plan.search.objective
        validate_unchanged(self.directory.path, changes)


def _describe_object(node: Any) -> Any:
    """Replace a Python object, such as a searcher or a domain, with the name of its type."""
    is_plain = isinstance(node, dict | list | str | int | float | Path | None)
    return node if is_plain else f"<{type(node).__name__} object>"
