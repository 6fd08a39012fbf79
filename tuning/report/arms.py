"""Grouping runs that differ only in their seed."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...trainers.core.errors import InputError
from ...trainers.core.settings import compute_digest
from ...trainers.inference.metrics import compute_optional_mean
from ..config.schema import OPERATIONAL_KEYS
from .filters import SettingNames
from .intervals import Difference, compute_paired_difference
from .records import RunRecord
from .tables import Estimate

_IGNORED_KEYS = OPERATIONAL_KEYS | {"seed"}


@dataclass(eq=False)
class Arm:
    """The finished runs that differ only in `seed`, operational keys and file locations."""

    name: str
    settings: dict[str, str]
    runs: list[RunRecord]

    def get_values_by_seed(self, metric: str) -> dict[int, float]:
        values = ((run.seed, run.metrics.get(metric)) for run in self.runs)
        return {seed: value for seed, value in values if value is not None}

    def compute_mean(self, metric: str) -> float | None:
        return compute_optional_mean(self.get_values_by_seed(metric).values())

    def compute_estimate(self, metric: str) -> Estimate | None:
        if not (values := list(self.get_values_by_seed(metric).values())):
            return None
        return Estimate(statistics.fmean(values), statistics.stdev(values) if values[1:] else None)

    def select_seeds(self, seeds: Collection[int]) -> Arm:
        return replace(self, runs=[run for run in self.runs if run.seed in seeds])

    def compute_difference(self, baseline: Arm, metric: str) -> Difference:
        values = self.get_values_by_seed(metric)
        return compute_paired_difference(values, baseline.get_values_by_seed(metric))


def mark_oracle(name: str, runs: Sequence[RunRecord]) -> str:
    """Append a marker to `name` if one of `runs` read its scored labels, unless `name` says so."""
    is_unmarked = "oracle" not in name.lower() and any(run.is_oracle for run in runs)
    return f"{name} (oracle)" if is_unmarked else name


def group_runs_into_arms(runs: Sequence[RunRecord], names: SettingNames) -> list[Arm]:
    """Group `runs` by config and input fingerprints.

    A run of format 1 has no fingerprints and may lack newer keys, so a run also joins an arm with
    the same swept settings if all keys that both configs have are equal.
    """
    path_keys = {key for run in runs for key in run.path_keys}
    arms_by_digest: dict[str, Arm] = {}
    arms_by_name: dict[str, list[tuple[Arm, dict[str, Any]]]] = defaultdict(list)
    for run in runs:
        settings = {key: value for key, value in run.settings.items() if _is_arm_key(key)}
        name = names.format_settings(settings) or "all runs"
        contents = {key: fingerprint["content"] for key, fingerprint in run.fingerprints.items()}
        digest = compute_digest(dict(_flatten_config(run.config, set(run.path_keys))), contents)
        if digest not in arms_by_digest:
            if any(arm.settings != settings for arm, _ in arms_by_name[name]):
                raise InputError(f"--name gives different settings the same name '{name}'")
            values = dict(_flatten_config(run.config, path_keys))
            matches = (arm for arm, other in arms_by_name[name] if other | values == values | other)
            arms_by_digest[digest] = next(matches, None) or Arm(name, settings, [])
            arms_by_name[name].append((arms_by_digest[digest], values))
        arms_by_digest[digest].runs.append(run)
    arms = list(dict.fromkeys(arms_by_digest.values()))
    name_counts: Counter[str] = Counter()
    for arm in arms:
        arm.runs.sort(key=lambda run: run.seed)
        name_counts[arm.name] += 1
        arm.name += f" (config {name_counts[arm.name]})" if name_counts[arm.name] > 1 else ""
        arm.name = mark_oracle(arm.name, arm.runs)
    return arms


def _is_arm_key(key: str) -> bool:
    return key.partition(".")[0] not in _IGNORED_KEYS


def _flatten_config(node: Any, excluded: set[str], key_path: str = "") -> Iterator[tuple[str, Any]]:
    if key_path in excluded or not _is_arm_key(key_path):
        return
    if not isinstance(node, dict | list):
        yield key_path, node
        return
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield from _flatten_config(child, excluded, f"{key_path}.{key}".lstrip("."))
