"""Merging one layer of a config over the preceding layers."""

from contextlib import suppress
from typing import Any

from ...trainers.core.errors import InputError
from ...trainers.core.paths import ConfigString
from ...trainers.methods import METHODS
from ...trainers.training.resolution import RawConfig, is_source_free
from ..storage.migration import FORMAT_KEY, FORMAT_VERSION, RUNS_KEY, apply_format_defaults
from .key_paths import (
    REGISTRIES,
    KeyPath,
    copy_nodes,
    find_item_index,
    get_component_name,
    get_frame_keys,
    get_setting_names,
    is_component,
    iter_leaves,
    parse_key,
    to_mapping,
)

_CLASS_MIX_KEYS = {"guide", "method", "source", "source_free", "start"}
_SECTIONS = {*REGISTRIES, "source", "optimizer", "source_optimizer", "resources", "search"}
_RANGE_KEYS = {"uniform", "log", "integer"}


class DumpedName(ConfigString):
    """The name of a component in a dumped config, which lists defaults as if they were set."""


def merge_configs(base: RawConfig, layer: RawConfig) -> RawConfig:
    """Return `base` with the keys of `layer` assigned. An assigned key is no longer swept."""
    leaves = [leaf for key, value in layer.items() for leaf in iter_leaves(key, value, base)]
    merged = copy_nodes(base)
    if isinstance(merged.get("sweep"), dict):
        for path, value in leaves:
            _pin_swept_key(merged, path, value)
    _assign_layer(merged, layer)
    if RUNS_KEY in base and merged.get("sweep") != base.get("sweep"):
        del merged[RUNS_KEY]
    paths = {path for path, _ in leaves}
    inherits_agent = "agent" in base and ("agent", "name") not in paths
    affects_class_mix = any(path[0] in _CLASS_MIX_KEYS for path in paths)
    return disable_unused_agent(merged) if inherits_agent and affects_class_mix else merged


def disable_unused_agent(raw_config: RawConfig) -> RawConfig:
    """Set `agent: none` if the run has no ClassMix, where a class ranking has no effect."""
    method = METHODS.get_class(get_component_name("method", raw_config.get("method")))
    uses_class_mix = method.mixes and not is_source_free(raw_config)
    return raw_config if uses_class_mix else raw_config | {"agent": "none"}


def _pin_swept_key(raw_config: RawConfig, path: KeyPath, value: Any) -> None:
    """Change the sweep axes of `raw_config` so that no run overrides `value` at `path`."""
    axes = raw_config["sweep"]
    for key, axis in list(axes.items()):
        axis_path = parse_key(key, raw_config)
        if axis_path[: len(path)] == path:
            del axes[key]
        elif path[: len(axis_path)] == axis_path and isinstance(axis, list):
            rest = path[len(axis_path) :]
            for item in axis:
                # A list, and a source that selects frames, replace every key below `axis_path`.
                item_paths = [item_path for item_path, _ in iter_leaves(key, item, raw_config)]
                if not any(path[: len(item_path)] == item_path for item_path in item_paths):
                    continue
                if is_component(axis_path) and rest == ("name",):
                    axes.pop(key, None)
                elif isinstance(item, dict | list):
                    _set_path(item, rest, copy_nodes(value), ".".join(path))


def _assign_layer(raw_config: RawConfig, layer: RawConfig) -> None:
    entries = []
    for key, value in copy_nodes(layer).items():
        entries.append((key, value))
        if key in _SECTIONS and isinstance(value, dict):
            dotted_keys = [child for child in value if "." in child]
            entries += [(f"{key}.{child}", value.pop(child)) for child in dotted_keys]
    # Of two spellings of one key, the later wins.
    last_index = {
        path: index
        for index, (key, value) in enumerate(entries)
        for path, _ in iter_leaves(key, value, {})
    }
    # Sections precede their keys, so that `agent` and `agent.alpha` work in either order.
    for index in sorted(range(len(entries)), key=lambda index: _get_depth(entries[index][0])):
        key, value = entries[index]
        if isinstance(value, dict) or last_index.get(parse_key(key, {}), index) == index:
            _assign_key(raw_config, key, value)


def _get_depth(key: str) -> int:
    """Count the dots in `key`. The `name` of a component has the depth of the component."""
    parent = key.removesuffix(".name")
    return (parent if is_component(parse_key(parent, {})) else key).count(".")


def _assign_key(raw_config: RawConfig, key: str, value: Any) -> None:
    section, *rest = key.split(".")
    old = raw_config.get(section)
    if section == "sweep" and (rest or isinstance(value, dict)):
        axes = old if rest and isinstance(old, dict) else {}
        _add_axes(axes, {".".join(rest): value} if rest else value, raw_config)
        raw_config["sweep"] = axes
    elif section in REGISTRIES:
        new = _set_path({}, tuple(rest), value, key) if rest else value
        format_version = raw_config.get(FORMAT_KEY, FORMAT_VERSION)
        raw_config[section] = _merge_component(section, old, new, format_version)
    elif section == "guide" and isinstance(old, dict | None) and (rest or isinstance(value, dict)):
        raw_config["guide"] = old or {}
        _assign_layer(raw_config["guide"], {".".join(rest): value} if rest else value)
    # The files of one dataset are not valid with the options of another.
    elif key == "source" and get_frame_keys(value):
        raw_config[key] = value
    else:
        _set_path(raw_config, (section, *rest), value, key)


def _add_axes(axes: RawConfig, new_axes: RawConfig, raw_config: RawConfig) -> None:
    """Add `new_axes` under dotted keys, and remove other spellings of those keys from `axes`."""

    def get_axis_path(key: str) -> KeyPath:
        path = parse_key(key, raw_config)
        return (*path, "name") if is_component(path) else path

    for key, axis in new_axes.items():
        if isinstance(axis, dict) and axis and not axis.keys() & _RANGE_KEYS:
            _add_axes(axes, {f"{key}.{child}": axis[child] for child in axis}, raw_config)
            continue
        for old_key in axes.keys() - {key}:
            if get_axis_path(old_key) == get_axis_path(key):
                del axes[old_key]
        axes[key] = axis


def _merge_component(section: str, old: Any, new: Any, format_version: int) -> Any:
    """Merge two choices of a component. If the name changes, only shared settings carry over."""
    if not isinstance(new, str | dict):
        return new
    old, new = to_mapping(old), to_mapping(new)
    if old and isinstance(new.get("name"), str) and new["name"] != old.get("name"):
        keys = get_setting_names(section, new)
        if isinstance(old.get("name"), DumpedName):
            keys -= _find_default_settings(section, old, format_version)
        old = {key: value for key, value in old.items() if key in keys}
    if section == "model" and "network" in new:
        network = _merge_component(section, old.get("network"), new["network"], format_version)
        return _merge_values(old, new) | {"network": network}
    return _merge_values(old, new)


def _find_default_settings(section: str, component: RawConfig, format_version: int) -> set[str]:
    """Return the keys of `component` whose values are the defaults of `format_version`."""
    with suppress(ValueError):
        name_only = apply_format_defaults({section: {"name": component["name"]}}, format_version)
        defaults = REGISTRIES[section].parse_settings(name_only[section])
        settings = REGISTRIES[section].parse_settings(component)
        return {key for key, value in defaults if getattr(settings, key) == value}
    return set()


def _merge_values(old: Any, new: Any) -> Any:
    if not isinstance(new, dict):
        return new
    if isinstance(old, list) and new:
        for key, value in new.items():
            _set_path(old, (key,), value, key)
        return old
    selects_other_frames = get_frame_keys(old) and get_frame_keys(new) - get_frame_keys(old)
    if not isinstance(old, dict) or selects_other_frames:
        return new
    return old | {key: _merge_values(old.get(key), value) for key, value in new.items()}


def _set_path(node: Any, path: KeyPath, value: Any, key: str) -> Any:
    """Merge `value` into `node` at `path`, in place where possible, and return the node."""
    if not path:
        return _merge_values(node, value)
    if isinstance(node, list):
        if (index := find_item_index(node, path[0])) is None:
            raise InputError(f"{key}: none of the list's {len(node)} items is '{path[0]}'")
        node[index] = _set_path(node[index], path[1:], value, key)
    elif isinstance(node, dict | None):
        node = {} if node is None else node
        node[path[0]] = _set_path(node.get(path[0]), path[1:], value, key)
    else:
        raise InputError(f"{key}: the value '{node}' has no key '{path[0]}'")
    return node
