"""The config resolver: from a preset, file, dict or config, and overrides, to a `RunConfig`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ...trainers.core.errors import InputError
from ...trainers.core.paths import ConfigString
from ...trainers.core.registry import get_config_name
from ...trainers.training.resolution import RawConfig, resolve_settings
from ..storage.migration import FORMAT_KEY, FORMAT_VERSION, RUNS_KEY, apply_format_defaults
from .bases import ConfigReader, is_preset_value
from .data_root import resolve_data_paths
from .distillation import apply_distillation_schedule
from .key_paths import (
    PATH_LIST_KEYS,
    REGISTRIES,
    copy_nodes,
    drop_keys,
    get_component_name,
    is_path_key,
)
from .merge import merge_configs
from .schema import RunConfig
from .yaml_parser import parse_yaml

ConfigSource = str | Path | Mapping[str, Any] | BaseModel
"""A preset name, the path of a config file, the contents of such a file, or a resolved config."""


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> RunConfig:
    """Resolve `source` with `dotted.key=value` overrides. The result resolves to itself."""
    return resolve_config(load_raw_config(source, overrides))


def load_raw_config(
    source: ConfigSource, overrides: Sequence[str] = (), format_version: int = FORMAT_VERSION
) -> RawConfig:
    """Merge `source`, the bases of `source` and `overrides`, including `sweep`, unvalidated.

    `format_version` is the storage format in which the run or sweep to continue was started.
    """
    if isinstance(source, str | Path):
        raw_config = ConfigReader().read_config(str(source))
    elif isinstance(source, Mapping | BaseModel):
        raw_config = ConfigReader().apply_base_configs(copy_nodes(source, _to_yaml_type))
    else:
        raise InputError(f"expected a preset name, a config file or a dict, not {source!r:.80}")
    if format_version < FORMAT_VERSION:
        raw_config[FORMAT_KEY] = format_version
    layer = ConfigString.wrap_strings(Path.cwd(), _parse_assignments(overrides, raw_config))
    return merge_configs(raw_config, layer)


def resolve_config(raw_config: RawConfig, guide_base: RawConfig | None = None) -> RunConfig:
    """Validate the run that `raw_config` describes, ignoring `sweep`.

    A `guide` mapping is merged over `guide_base`, which defaults to `raw_config`.
    """
    format_version = raw_config.get(FORMAT_KEY, FORMAT_VERSION)
    values = drop_keys(raw_config, "callbacks", "search", "sweep", FORMAT_KEY, RUNS_KEY)
    values = resolve_data_paths(apply_format_defaults(_fill_default_names(values), format_version))
    values = apply_distillation_schedule(values)
    is_preset_width = is_preset_value(values.get("image_width"))
    if isinstance(values.get("guide"), dict):
        # Validating the run first keeps the run's errors from being reported as the guide's.
        student = resolve_settings(RunConfig, values | {"guide": None}, is_preset_width)
        try:
            values["guide"] = _resolve_guide(guide_base or raw_config, student)
        except InputError as error:
            message = "\n".join(f"guide: {line}" for line in str(error).splitlines())
            raise InputError(message) from error
    return resolve_settings(RunConfig, values, is_preset_width)


def parse_overrides(overrides: Sequence[str]) -> RawConfig:
    """Parse `dotted.key=value` overrides into a nested mapping, without a base config."""
    return _fill_default_names(merge_configs({}, _parse_assignments(overrides, {})))


def _resolve_guide(raw_config: RawConfig, student: RunConfig) -> RunConfig:
    """Resolve the run that trains the guide: the `guide` mapping, merged over `raw_config`."""
    layer = ConfigReader().apply_base_configs(raw_config["guide"])
    if isinstance(layer.get("guide"), dict):
        raise InputError("guide: a nested guide must be a trained model, not a mapping")
    base = drop_keys(
        raw_config, "guide", "setting_schedule", *(["start"] if "model" in layer else [])
    )
    # A dump or a base can contain the targets of another run. Format 2 trained the guide on those.
    if FORMAT_KEY not in raw_config and _omits_targets(layer, student):
        layer = drop_keys(layer, "targets", "stages")
    # The guide's pseudo-labels would pass on the labels of any scored frame that it trained on.
    partition = {
        "labelled_holdout": student.holdout_fraction,
        "labelled_folds": None if student.labelled_fold is None else student.labelled_folds,
        "labelled_fold": student.labelled_fold,
    }
    merged = merge_configs(base, layer)
    return resolve_config(merged | partition if student.labelled_targets else merged)


def _omits_targets(layer: RawConfig, student: RunConfig) -> bool:
    """Return whether `targets` or `stages` of `layer` lacks a target that `student` trains on."""

    def list_names(node: Any) -> list[str]:
        if isinstance(node, list):
            return [name for child in node for name in list_names(child)]
        return [str(node.get("name") if isinstance(node, dict) else node)]

    lists = [layer[key] for key in ("targets", "stages") if isinstance(layer.get(key), list)]
    return any(set(student.trained_targets) - set(list_names(items)) for items in lists)


def _fill_default_names(raw_config: RawConfig) -> RawConfig:
    """Add the default `name` to each component for which the layers only give settings."""
    return raw_config | {
        section: {"name": get_component_name(section, None)} | raw_config[section]
        for section in REGISTRIES
        if isinstance(raw_config.get(section), dict)
    }


def _to_yaml_type(node: Any) -> Any:
    """Convert a Python value to a type that a YAML file yields, and a class to its name."""
    if isinstance(node, BaseModel):
        return node.model_dump(mode="json")
    if isinstance(node, Mapping):
        return {str(key): child for key, child in node.items()}
    if isinstance(node, tuple | range):
        return list(node)
    if isinstance(node, type):
        return get_config_name(node, REGISTRIES.values())
    return node.tolist() if hasattr(node, "tolist") else node


def _parse_assignments(overrides: Sequence[str], raw_config: RawConfig) -> RawConfig:
    """Parse `overrides` into a layer with dotted keys, in the order of their last occurrence."""
    texts: dict[str, str] = {}
    for override in overrides:
        key, separator, text = override.partition("=")
        if not (key := key.strip()) or not separator:
            raise InputError(f"--set {override}: expected dotted.key=value")
        texts.pop(key, None)
        texts[key] = text
    # The selected components determine which of their settings are paths.
    choice_keys = [key for key in texts if key.removesuffix(".name") in REGISTRIES]
    choices = {key: parse_yaml(texts[key], f"--set {key}") for key in choice_keys}
    inherited = {section: raw_config[section] for section in raw_config.keys() & REGISTRIES}
    components = merge_configs(inherited, choices)

    def parse_value(key: str, text: str) -> Any:
        # A path may contain brackets, colons or `#`, which are syntax in YAML.
        is_yaml = text in ("", "null") or (key == "guide" and text.startswith("{"))
        if key.rpartition(".")[2] in PATH_LIST_KEYS and text.startswith("[") and text.endswith("]"):
            is_yaml = not Path(text).exists()
        is_path = not is_yaml and is_path_key(components, key)
        return text if is_path else parse_yaml(text, f"--set {key}")

    return {key: parse_value(key, text) for key, text in texts.items()}
