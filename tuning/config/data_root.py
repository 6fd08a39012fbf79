"""Substituting `data_root` and `roots` into the data paths of a config."""

from pathlib import Path
from typing import Any

from ...trainers.core.errors import InputError, make_unknown_name_error
from ...trainers.core.paths import resolve_paths
from ...trainers.data.sources.layouts import LAYOUTS
from ...trainers.data.sources.public_datasets import find_dataset_root
from ...trainers.training.resolution import RawConfig
from .key_paths import copy_nodes, drop_keys

_PLACEHOLDER = "${data_root}"


def uses_data_root(raw_config: RawConfig) -> bool:
    """Return whether `raw_config` has a path below `data_root`, or names a public dataset."""
    return any(text in str(raw_config) for text in (_PLACEHOLDER, "'dataset'"))


def resolve_data_paths(raw_config: RawConfig) -> RawConfig:
    """Expand `${data_root}`, set the `root` of each public dataset, and remove both options."""
    data_root, usages = resolve_paths(raw_config.get("data_root")), []
    roots = raw_config.get("roots") or {}
    if not isinstance(roots, dict):
        raise InputError(f"roots: expected a mapping from datasets to directories, not {roots!r}")
    for dataset in roots.keys() - LAYOUTS.keys():
        raise InputError(f"roots: {make_unknown_name_error('dataset', dataset, LAYOUTS)}")

    def expand_placeholder(node: Any) -> Any:
        if not (isinstance(node, str) and node.startswith(_PLACEHOLDER)):
            return node
        if not isinstance(data_root, str):
            raise InputError(f"the path {node} requires `data_root`; add --set data_root=DIR")
        usages.append(node)
        return data_root + node.removeprefix(_PLACEHOLDER)

    def add_dataset_root(node: Any) -> Any:
        dataset = str(node.get("dataset")) if isinstance(node, dict) else ""
        if dataset not in LAYOUTS or node.get("root"):
            return node
        if dataset in roots or not isinstance(data_root, str):
            return node | {"root": roots.get(dataset)}
        usages.append(dataset)
        return node | {"root": str(find_dataset_root(dataset, Path(data_root)))}

    values = copy_nodes(drop_keys(raw_config, "data_root", "roots"), add_dataset_root)
    values = copy_nodes(values, expand_placeholder)
    if data_root and not usages:
        raise InputError(f"data_root is set, but no path in this config starts with {_PLACEHOLDER}")
    return values
