"""Expansion of a config's `sweep` section into runs."""

import itertools
import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...trainers.core.errors import InputError
from ...trainers.core.settings import compute_digest
from ...trainers.data.config import DEFAULT_HOLDOUT
from ...trainers.training.resolution import RawConfig, validate_settings
from ..config import RunConfig
from ..config.key_paths import drop_keys
from ..config.resolver import resolve_config
from ..config.sweep import resolve_sweep_run
from ..storage.migration import RUNS_KEY
from ..storage.sweep_directory import format_swept_value
from .search import SearchSettings

MAX_RUNS = 10_000
_MAX_NAME_BYTES = 120


@dataclass(frozen=True)
class PlannedRun:
    settings: dict[str, str]
    """The formatted value of each swept key."""
    config: RunConfig

    @cached_property
    def key(self) -> str:
        return compute_digest(self.config.to_identity_dict())

    @property
    def label(self) -> str:
        return ",".join(f"{key}={value}" for key, value in self.settings.items()) or "run"

    @property
    def directory_name(self) -> str:
        name = re.sub(r"[^\w.,=+~-]+", "_", self.label).encode()
        return name[:_MAX_NAME_BYTES].decode(errors="ignore")

    @property
    def setting(self) -> PlannedRun:
        """The run without its swept `seed`. All runs of one setting have the same label."""
        return PlannedRun(drop_keys(self.settings, "seed"), self.config)


class SweepPlan:
    """The Cartesian product of the lists in `grid`, repeated for each sample of the `ranges`."""

    def __init__(self, raw_config: RawConfig) -> None:
        self.callbacks = raw_config.get("callbacks")
        self.raw_config = drop_keys(raw_config, "callbacks")
        self.base = resolve_config(self.raw_config)
        self.search = validate_settings(SearchSettings, raw_config.get("search") or {}, "search")
        self._validate_objective()
        # A cross-validated score exists only at the end of a run, too late for a scheduler.
        has_score = self.base.labelled_holdout or (
            self.base.labelled_folds and not self.search.uses_scheduler
        )
        if self.search.objective == "labelled" and not has_score:
            self.raw_config["labelled_holdout"] = DEFAULT_HOLDOUT
            self.base = resolve_config(self.raw_config)
        self.grid, self.ranges = _split_axes(raw_config.get("sweep") or {})
        self.sample_count = self.search.samples if self.ranges else 1
        if (run_count := self.sample_count * math.prod(map(len, self.grid.values()))) > MAX_RUNS:
            raise InputError(f"sweep: {run_count:,} runs exceed the limit of {MAX_RUNS:,}")
        self._validate_axes()

    @property
    def keys(self) -> list[str]:
        return [*self.grid, *self.ranges]

    @property
    def is_adaptive(self) -> bool:
        """Whether later samples depend on the results of earlier ones."""
        return bool(self.ranges) and self.search.uses_searcher

    @cached_property
    def runs_per_sample(self) -> int:
        return len(self.expand_runs(self._boundary_samples[0]))

    def draw_random_samples(self) -> list[dict[str, Any]]:
        if not self.ranges:
            return [{}]
        from .space import draw_random_sample

        indices = range(self.sample_count)
        return [draw_random_sample(self.ranges, self.search.seed, index) for index in indices]

    def expand_runs(self, *samples: dict[str, Any]) -> list[PlannedRun]:
        """Return the runs of `samples`. Combinations that resolve to one config are merged."""
        runs: dict[str, PlannedRun] = {}
        grid_points = self.raw_config.get(RUNS_KEY) or [
            dict(zip(self.grid, values, strict=True))
            for values in itertools.product(*self.grid.values())
        ]
        for sample, grid_point in itertools.product(samples, grid_points):
            values, config = resolve_sweep_run(self.raw_config, grid_point | sample)
            run = PlannedRun({key: format_swept_value(values[key]) for key in values}, config)
            runs.setdefault(run.key, run)
        return list(runs.values())

    @cached_property
    def boundary_runs(self) -> list[PlannedRun]:
        """The runs with all ranges at each of their bounds or categories."""
        return self.expand_runs(*self._boundary_samples)

    @cached_property
    def _boundary_samples(self) -> list[dict[str, Any]]:
        if not self.ranges:
            return [{}]
        from .space import draw_random_sample, list_boundary_values

        sample = draw_random_sample(self.ranges, self.search.seed, 0)
        axes = {key: list_boundary_values(self.ranges[key]) or [sample[key]] for key in sample}
        indices = range(max(map(len, axes.values())))
        return [{key: axis[index % len(axis)] for key, axis in axes.items()} for index in indices]

    def _validate_objective(self) -> None:
        objective, targets = self.search.objective, self.base.targets
        split = {"oracle": "val", "labelled": "labelled"}.get(objective)
        if split and not any(getattr(t, split) for t in targets if t.name in self.base.schedule[0]):
            raise InputError(
                f"search.objective: `{objective}` needs a `{split}` for the first stage"
            )

    def _validate_axes(self) -> None:
        used_keys = {key for run in self.boundary_runs for key in run.settings}
        for key in self.keys:
            if key not in used_keys:
                section = key.partition(".")[0]
                raise InputError(f"sweep.{key}: no {section} in this sweep has that setting")
        if self.search.pbt:
            self._validate_population()

    def _validate_population(self) -> None:
        if not self.ranges or self.grid.keys() - {"seed"} or self.base.setting_schedule:
            raise InputError(
                "search.pbt: needs at least one range in `sweep`, no list other than `seed`, "
                "and no `setting_schedule`"
            )
        schedule = [{"step": i, "values": v} for i, v in enumerate(self._boundary_samples)]
        try:
            resolve_config(self.raw_config | {"setting_schedule": schedule})
        except InputError as error:
            raise InputError(f"search.pbt: {error}") from error


def _split_axes(axes: Any) -> tuple[dict[str, list[Any]], dict[str, Any]]:
    if not isinstance(axes, dict):
        raise InputError("sweep: expected a mapping from keys to lists of values")
    grid, ranges = {}, {}
    for key, axis in axes.items():
        if str(key).partition(".")[0] == "callbacks":
            # Swept values become directory names, and callback arguments may be secrets.
            raise InputError(f"sweep.{key}: callbacks apply to the whole sweep and cannot be swept")
        if isinstance(axis, list) and axis:
            grid[key] = axis
        else:
            # `space` imports Tune, which is slow, and which a config without ranges does not need.
            from .space import parse_domain

            ranges[key] = parse_domain(key, axis)
    return grid, ranges
