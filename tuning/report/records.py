"""Reading the finished and unfinished runs in a run or sweep directory."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from ...trainers.core.errors import InputError
from ...trainers.core.fetch import fetch_input, is_not_weights
from ...trainers.data.classes import CLASS_SETS, ClassSet, get_class_set
from ..storage.comparability import Fingerprints, validate_comparable
from ..storage.migration import infer_stage_starts
from ..storage.run_directory import RunDirectory, RunStatus
from ..storage.sweep_directory import SweepDirectory, SweepManifest, format_swept_value
from ..tracking.scores import Scores
from ..verdict.record import Verdict, read_verdict
from .filters import NO_FILTER, RunFilter

_STORED_METRICS = "mean_miou", "forgetting", "peak_forgetting"


@dataclass(frozen=True)
class RunRecord:
    directory: RunDirectory
    status: RunStatus
    settings: dict[str, str]
    config: dict[str, Any]
    """Empty for a run of format 1 whose directory has a user-written `config.yaml`."""
    fingerprints: Fingerprints
    path_keys: list[str]
    """The config keys whose values are file paths."""
    results: dict[str, Any]
    """Empty before the first evaluation."""
    decisions: dict[str, np.ndarray]
    """The `step` (T,) of each logged decision, and each per-class series (T, C) of the run."""
    action_fields: set[str]
    """The fields of `Action`, other than `ranking`, that the agent set."""

    @property
    def name(self) -> str:
        return self.directory.path.name

    @property
    def seed(self) -> int:
        return self.config.get("seed", 0)

    @property
    def is_oracle(self) -> bool:
        """Whether the agent or the reward read the `val` labels. Older results lack the key."""
        return self.results.get("oracle") or self.config.get("agent", {}).get("name") == "oracle"

    def get_setting(self, key: str) -> Any:
        """Return the value of the dotted `key`: a number, a boolean, or a component's name."""
        if (text := self.settings.get(key)) is None:
            with suppress(KeyError):
                return _get_config_value(self.config, key)
            return None
        for numeric_type in (int, float):
            with suppress(ValueError):
                return numeric_type(text)
        return {"True": True, "False": False}.get(text, text)

    @cached_property
    def scores(self) -> Scores:
        # The results of format 2 lack `box_domains`.
        targets = self.config.get("targets", [])
        box_domains = [target["name"] for target in targets if (target["val"] or {}).get("boxes")]
        return Scores.from_results(self.results | {"box_domains": box_domains})

    @cached_property
    def verdict(self) -> Verdict | None:
        return read_verdict(self.directory.path)

    @cached_property
    def metrics(self) -> dict[str, float | None]:
        """The final metrics; empty for an unfinished run."""
        if self.status != "finished":
            return {}
        scores, worst = self.scores, self.scores.find_worst_class()
        metrics = {name: self.results[name] for name in (*_STORED_METRICS, "label_free_score")}
        if (labelled_score := self.results.get("labelled_score")) is not None:
            metrics["labelled_score"] = labelled_score
        if scores.box_scores:
            # Recomputed, because format 2 stored one mean over masks and boxes.
            totals = scores.compute_totals()
            metrics |= {k: v for k, v in totals.items() if k in metrics or k.startswith("box_")}
        return metrics | {
            "worst_class_iou": worst[0] if worst else None,
            "unadapted_miou": scores.compute_mean_miou(0),
            "source_miou": scores.source_miou[-1],
            **{f"miou/{d}": miou for d, miou in zip(scores.domains, scores.miou[-1], strict=True)},
        }

    @property
    def stage_starts(self) -> list[int]:
        """The first step of each stage, followed by the run's total step count."""
        return self.results.get("stage_starts") or infer_stage_starts(
            self.results, self.config, self.decisions.get("step", ())
        )

    @property
    def class_set(self) -> ClassSet:
        names = tuple(self.scores.classes)
        built_in = (name for name, class_set in CLASS_SETS.items() if class_set.names == names)
        is_custom = isinstance(self.config.get("classes"), list)
        return get_class_set(names if is_custom else next(built_in, names))

    @property
    def stage_names(self) -> list[str]:
        return [" + ".join(stage) for stage in self.results["stages"]]

    def describe_status(self) -> str:
        """Return the status with the failure reason or the current step."""
        if reason := self.directory.read_reason():
            return f"{self.status}: {reason}"
        if self.status == "unfinished" and self.results:
            return f"unfinished: at step {self.results['step']}"
        return self.status


@dataclass(frozen=True)
class Study:
    """The runs of a sweep, or a single run."""

    path: Path
    manifest: SweepManifest
    records: list[RunRecord]
    run_filter: RunFilter
    unfiltered_settings: list[dict[str, str]]
    """The swept values of every run, including those that `run_filter` omits."""

    @property
    def finished(self) -> list[RunRecord]:
        return [record for record in self.records if record.status == "finished"]

    @property
    def unfinished(self) -> list[RunRecord]:
        return [record for record in self.records if record.status != "finished"]

    @property
    def has_oracle_objective(self) -> bool:
        return self.manifest.objective == "oracle"

    @property
    def uses_pbt(self) -> bool:
        # The manifest stores the config's spelling, which is a string if it is from `--set`.
        return TypeAdapter(bool).validate_python(self.manifest.search.get("pbt", False))


def get_initial_model_title(runs: Iterable[RunRecord]) -> str:
    """Name the model before the first stage, which `start` may have adapted already."""
    return "initial model" if any(run.config.get("start") for run in runs) else "unadapted"


def read_study(path: Path, run_filter: RunFilter = NO_FILTER) -> Study:
    fetch_input(path, is_not_weights)
    sweep = SweepDirectory(path)
    if sweep.manifest_file.exists():
        records = [
            _read_run(sweep.get_run_directory(name), sweep.manifest.keys, swept_values)
            for name, swept_values in sweep.manifest.runs.items()
        ]
    elif (run := RunDirectory(path)).contains_run or run.has_scores:
        records = [_read_run(run, [], {})]
    else:
        problem = "contains no run or sweep" if path.exists() else "no such directory"
        raise InputError(f"{path}: {problem}")
    settings = [run.settings for run in records]
    selected = [records[index] for index in run_filter.select_indices(settings)]
    validate_comparable({run.name: run.fingerprints for run in selected}, sweep.manifest.keys)
    return Study(path, sweep.manifest, selected, run_filter, settings)


def _get_config_value(node: Any, key: str) -> Any:
    """Return the value or component name at the dotted `key`. Raise `KeyError` if it is absent."""
    for segment in key.split("."):
        if not isinstance(node, dict):
            raise KeyError(key)
        node = node[segment]
    return node.get("name", node) if isinstance(node, dict) else node


def _read_run(directory: RunDirectory, keys: list[str], swept_values: dict[str, str]) -> RunRecord:
    stored, settings = directory.read_record() or {}, {}
    config = stored.get("config") or directory.read_config()
    for key in keys:
        # A run that predates one of the sweep's keys has the value in its config.
        with suppress(KeyError):
            value = swept_values.get(key)
            settings[key] = value or format_swept_value(_get_config_value(config, key))
    results = directory.read_results() or {}
    curriculum = results.pop("curriculum", {})
    inputs = stored.get("fingerprints", {}), list(stored.get("paths", ()))
    actions = _to_arrays(curriculum), set().union(*curriculum.get("levers", []))
    return RunRecord(directory, directory.status, settings, config, *inputs, results, *actions)


def _to_arrays(curriculum: dict[str, list[Any]]) -> dict[str, np.ndarray]:
    """Convert the decisions to arrays; as Python lists, a thousand runs would need a gigabyte."""
    series = {name: curriculum.get(name, []) for name in ("rank", "pasted", "reward")}
    for name in ("logit_offsets", "loss_weights"):
        series[name] = [parameters.get(name) for parameters in curriculum.get("levers", [])]
    arrays = {"step": np.array(curriculum.get("step", []), int)}
    for name, rows in series.items():
        if first_row := next(filter(None, rows), None):
            arrays[name] = np.array([row or [np.nan] * len(first_row) for row in rows], np.float32)
    return arrays
