"""Resolving one run of a sweep."""

from typing import Any

from ...trainers.training.resolution import RawConfig
from ..storage.migration import FORMAT_KEY
from .key_paths import REGISTRIES, drop_keys, get_setting_names
from .merge import disable_unused_agent, merge_configs
from .resolver import resolve_config
from .schema import RunConfig

# Other swept keys apply to the student only, so that the compared runs share one guide.
_GUIDE_SECTIONS = {
    *("classes", "source", "targets", "stages", "score_on", "data_root", "roots"),
    *("guide", "seed", "source_free", "start", "control"),
}


def resolve_sweep_run(
    raw_config: RawConfig, values: dict[str, Any]
) -> tuple[dict[str, Any], RunConfig]:
    """Resolve `raw_config` with one value for each swept key.

    Return the `values` that take effect, and the config. A setting that the run's component lacks
    is omitted, and the agent is `none` in a run without ClassMix.
    """
    base = drop_keys(raw_config, "sweep")
    choices = {key: value for key, value in values.items() if "." not in key.removesuffix(".name")}
    requested = merge_configs(base, choices)
    if (merged := disable_unused_agent(requested)) is not requested:
        values = values | dict.fromkeys(values.keys() & {"agent", "agent.name"}, "none")
    values = {key: value for key, value in values.items() if _is_supported(merged, key)}
    merged = merge_configs(merged, drop_keys(values, *choices))
    guide_base = None
    # Sweeps of format 2 trained a guide for each run.
    if isinstance(merged.get("guide"), dict) and FORMAT_KEY not in base:
        shared = {key: values[key] for key in values if key.partition(".")[0] in _GUIDE_SECTIONS}
        guide_base = merge_configs(base, shared)
    return values, resolve_config(merged, guide_base)


def _is_supported(raw_config: RawConfig, key: str) -> bool:
    """Return false for a key such as `agent.alpha` if the selected agent lacks that setting."""
    section, *rest = key.split(".")
    is_setting = section in REGISTRIES and rest
    return not is_setting or rest[0] in get_setting_names(section, raw_config.get(section))
