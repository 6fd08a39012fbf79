"""The searcher that Tune calls, which wraps the searcher that the config names."""

import math
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from ray.tune.search import Searcher

from ...trainers.core.errors import InputError
from ...trainers.core.settings import compute_digest
from ..config.key_paths import to_mapping
from .space import Sample, round_value
from .trial_queue import TrialQueue
from .tune_objects import NotPersisted, build_tune_object, convert_argument_errors, get_entry_name

_MAX_STARTUP_SAMPLES = 5


class SweepSearcher(NotPersisted, Searcher):
    """Suggests the unfinished runs first, and then the runs of each new sample.

    As under Tune's `Repeater`, the inner searcher receives one result per sample: the mean
    objective of the sample's runs. It also receives the results of earlier commands.
    """

    def __init__(self, queue: TrialQueue) -> None:
        super().__init__()
        self.queue, self.runs, self.plan = queue, queue.runs, queue.runs.plan
        self._samples = self.runs.directory.manifest.samples
        self._startup_count = min(_MAX_STARTUP_SAMPLES, math.ceil(self.plan.sample_count / 2))
        stored_samples = self.runs.initial_samples if self.plan.is_adaptive else []
        self._unreported: list[tuple[str | None, Sample, list[str]]] = [
            (None, sample, names) for sample, names in stored_samples
        ]
        self._earlier_samples = list(self._samples)
        if self.plan.search.uses_searcher:
            with convert_argument_errors("search.algorithm"):
                self._searcher = self._build_searcher()

    def suggest(self, trial_id: str) -> Any:
        while not self.queue.waiting and self.runs.remaining_sample_count and self._draw_sample():
            pass
        if self.queue.waiting:
            return self.queue.start_trial(trial_id)
        # While the search is unfinished, Tune keeps an idle worker for a trial that resumes.
        return Searcher.FINISHED if self.queue.is_drained or self.queue.error else None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing: `report_results` reads the objectives from the run directories."""

    def save(self, checkpoint_path: str) -> None:
        """Do nothing: the sweep directory contains the state."""

    def _draw_sample(self) -> bool:
        """Queue the runs of a new sample. Return False if the searcher must wait for results."""
        self.report_results()
        drawn_count = len(self._samples)
        reported_count = drawn_count - len(self._unreported)
        # With enough slots, all samples would otherwise be drawn before the first result.
        required_count = max(self._startup_count, drawn_count // 2 + 1)
        if drawn_count >= self._startup_count and reported_count < required_count:
            return False
        sample_id = f"sample-{drawn_count}-{len(self._earlier_samples)}"
        suggestion = self._searcher.suggest(sample_id)
        if suggestion == Searcher.FINISHED:
            self.runs.sample_count = drawn_count
        if not isinstance(suggestion, dict):
            return False
        if suggestion.keys() != (ranges := self.plan.ranges).keys():
            message = f"expected the keys of the ranges, {[*ranges]}, not {[*suggestion]}"
            self.queue.error = InputError(f"search.algorithm: {message}")
            return False
        sample = {key: round_value(ranges[key], suggestion[key]) for key in ranges}
        names = self.runs.add_sample(sample)
        self._unreported.append((sample_id, sample, names))
        self.queue.add_runs(names)
        if sample in self._earlier_samples:
            # A searcher with a fixed seed repeats the suggestions of an earlier command.
            self._earlier_samples.remove(sample)
        else:
            self._samples.append(sample)
            self.runs.directory.save_manifest()
        return True

    def report_results(self) -> None:
        """Report each sample whose runs have all ended to the inner searcher, once."""
        queued_names = self.queue.queued_names
        for entry in [entry for entry in self._unreported if queued_names.isdisjoint(entry[2])]:
            self._unreported.remove(entry)
            sample_id, sample, names = entry
            # A stopped or failed sample counts as pruned, so that the searcher avoids its region.
            value = self.runs.read_objective(names)
            if sample_id:
                result = None if value is None else {self._searcher.metric or "objective": value}
                self._searcher.on_trial_complete(sample_id, result)
            else:
                with suppress(NotImplementedError):
                    self._searcher.add_evaluated_point(sample, value or 0.0, pruned=value is None)

    def _build_searcher(self) -> Searcher:
        entry, seed = self.plan.search.algorithm, self.plan.search.seed
        defaults: dict[str, Any] = {"seed": seed}
        if get_entry_name(entry) == "optuna":
            if not find_spec("optuna"):
                raise InputError("'optuna' requires Optuna: pip install optuna")
            import optuna

            optuna.logging.set_verbosity(optuna.logging.ERROR)
            seed = int(compute_digest(seed, len(self._samples))[:8], 16)
            sampler = optuna.samplers.TPESampler(n_startup_trials=self._startup_count, seed=seed)
            defaults = {"sampler": sampler}
            entry = to_mapping(entry) | {"name": "ray.tune.search.optuna:OptunaSearch"}
        searcher = build_tune_object(entry, Searcher, ["random", "optuna"], **defaults)
        searcher.set_search_properties("objective", "max", self.plan.ranges)
        if searcher.mode == "min":
            raise InputError("the objective is maximized, but the searcher's mode is 'min'")
        return searcher
