"""Traversal of raw configs, in which the dotted and nested spellings of a key are one path."""

from collections.abc import Callable, Iterator
from typing import Any

from ...agents import AGENTS
from ...envs import REWARDS
from ...trainers.core.paths import is_collection_field
from ...trainers.core.registry import Registry
from ...trainers.core.settings import Settings
from ...trainers.data.sources.domains import Target
from ...trainers.methods import METHODS
from ...trainers.models import MODELS
from ...trainers.retention import RETENTIONS
from ...trainers.training.resolution import RawConfig
from .schema import RunConfig

KeyPath = tuple[str, ...]

REGISTRIES: dict[str, Registry[Any]] = {
    registry.category: registry for registry in (MODELS, METHODS, RETENTIONS, AGENTS, REWARDS)
}
"""The registry of each config section that selects a component by `name`."""

PATH_LIST_KEYS = "images", "labels"
"""The keys of a split that take a path or a list of paths."""

_FRAME_KEYS = {"images", "dataset", "scenes"}


def copy_nodes(node: Any, convert: Callable[[Any], Any] = lambda node: node) -> Any:
    """Copy the lists and mappings in `node`, applying `convert` to each node before its children.

    Other objects, such as the caller's Tune callbacks, are not copied.
    """
    node = convert(node)
    if isinstance(node, dict):
        return {key: copy_nodes(child, convert) for key, child in node.items()}
    return [copy_nodes(child, convert) for child in node] if isinstance(node, list) else node


def drop_keys(mapping: RawConfig, *keys: str) -> RawConfig:
    return {key: value for key, value in mapping.items() if key not in keys}


def parse_key(key: str, raw_config: RawConfig) -> KeyPath:
    """Split the dotted `key`, and replace the index of a target with the target's name."""
    section, *rest = key.split(".")
    if section == "guide" and rest:
        return ("guide", *parse_key(".".join(rest), raw_config))
    targets = raw_config.get("targets")
    if section == "targets" and rest and isinstance(targets, list):
        index = find_item_index(targets, rest[0])
        if index is not None and isinstance(targets[index], dict):
            rest[0] = str(targets[index].get("name", rest[0]))
    return (section, *rest)


def find_item_index(items: list[Any], key: str) -> int | None:
    """Return the index of the item that `key` addresses, by the item's `name` or by position."""
    for index, item in enumerate(items):
        if isinstance(item, dict) and item.get("name") == key:
            return index
    return int(key) if key.isdecimal() and int(key) < len(items) else None


def iter_leaves(key: str, value: Any, raw_config: RawConfig) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each key path that assigning `value` to `key` replaces, with the new value.

    `agent: rare`, `agent.name: rare` and `agent: {name: rare}` all yield `("agent", "name")`.
    """
    path = parse_key(key, raw_config)
    if isinstance(value, dict) and not (path[-1] == "source" and get_frame_keys(value)):
        for child_key, child in value.items():
            yield from iter_leaves(f"{key}.{child_key}", child, raw_config)
    else:
        yield (*path, "name") if is_component(path) and isinstance(value, str) else path, value


def is_component(path: KeyPath) -> bool:
    """Return whether `path` selects a component, as `agent` and `guide.model.network` do."""
    section, *rest = path[1:] if path[0] == "guide" and path[1:] else path
    return section in REGISTRIES and (not rest or (section, {*rest}) == ("model", {"network"}))


def get_frame_keys(split: Any) -> set[str]:
    """Return the keys with which `split` selects frames: `images`, `dataset` or `scenes`."""
    return {key for key in _FRAME_KEYS if split.get(key)} if isinstance(split, dict) else set()


def to_mapping(component: Any) -> RawConfig:
    """Return a component's name or mapping as a mapping."""
    return component if isinstance(component, dict) else {"name": component} if component else {}


def get_component_name(section: str, component: Any) -> str:
    """Return the name in `component`, or else the default name for `section`."""
    return str(to_mapping(component).get("name") or RunConfig.model_fields[section].default.name)


def get_setting_names(section: str, component: Any) -> set[str]:
    """Return the settings that the class named in `component` accepts."""
    return set(REGISTRIES[section].get_setting_names(get_component_name(section, component)))


def is_path_key(raw_config: RawConfig, key: str) -> bool:
    """Return whether `key` is typed as a single path, for the components of `raw_config`."""
    section, *rest = key.split(".")
    if section in ("data_root", "roots"):
        return len(rest) == (section == "roots")
    if section == "guide" and rest:
        return is_path_key({}, ".".join(rest))
    schema: type[Settings] = Target if section in ("source", "targets") else RunConfig
    if section in REGISTRIES and rest:
        component = raw_config.get(section)
        # A model may wrap another model, as HRDA does.
        for child_key in rest[:-1] if section == "model" else ():
            component = to_mapping(component).get(child_key)
        schema = REGISTRIES[section].get_settings_type(get_component_name(section, component))
    elif rest and schema is RunConfig:
        return False
    field = key.rpartition(".")[2]
    if schema is Target and field in PATH_LIST_KEYS:
        return True
    return field in schema.get_path_keys() and not is_collection_field(schema.model_fields[field])
