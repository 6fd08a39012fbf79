"""Detection of path settings by their type annotation, and resolution of relative paths."""

import os
from itertools import chain
from pathlib import Path, PurePath
from typing import Annotated, Any, get_args, get_origin

from pydantic.fields import FieldInfo

from .errors import InputError
from .uris import resolve_location, strip_uri_options

HUB_PREFIX = "hf-hub:"
_IS_LOCATION = object()

Location = Annotated[str, _IS_LOCATION]
"""A weights location: a file, a directory, a URI or `hf-hub:owner/name[@revision]`."""


class ConfigString(str):
    """A string from a config. If it is used as a path, it is relative to `base_directory`."""

    base_directory: Path

    @classmethod
    def wrap_strings(cls, base_directory: Path, node: Any) -> Any:
        """Convert every string in `node` to a `ConfigString` with `base_directory`."""
        if isinstance(node, dict):
            return {key: cls.wrap_strings(base_directory, child) for key, child in node.items()}
        if isinstance(node, list | tuple):
            return [cls.wrap_strings(base_directory, child) for child in node]
        if not isinstance(node, str | PurePath) or isinstance(node, cls):
            return node
        # Swept values reach directory names and reports without validation.
        text = cls(strip_uri_options(str(node)))
        text.base_directory = base_directory
        return text


def resolve_paths(node: Any) -> Any:
    """Convert every URI and `ConfigString` in `node`, except hub locations, to an absolute path."""
    if isinstance(node, dict):
        return {key: resolve_paths(child) for key, child in node.items()}
    if isinstance(node, list):
        return [resolve_paths(child) for child in node]
    if not isinstance(node, str) or node.startswith(HUB_PREFIX):
        return node
    if "\0" in node:
        raise InputError(f"{node!r} is not a path: it contains a null byte")
    if "://" in node:
        return str(resolve_location(node))
    if not isinstance(node, ConfigString):
        return node
    return os.path.realpath(node.base_directory / os.path.expanduser(node))  # noqa: PTH111


def is_location_field(field: FieldInfo) -> bool:
    return _IS_LOCATION in [*field.metadata, *_flatten_annotation(field.annotation)]


def is_path_field(field: FieldInfo) -> bool:
    """Return whether `field` is a path, or a list or mapping of paths."""
    classes = (member for member in _flatten_annotation(field.annotation) if type(member) is type)
    return is_location_field(field) or any(issubclass(cls, PurePath) for cls in classes)


def is_collection_field(field: FieldInfo) -> bool:
    members = _flatten_annotation(field.annotation)
    return any(get_origin(member) in (dict, list, tuple) for member in members)


def _flatten_annotation(annotation: Any) -> list[Any]:
    return [annotation, *chain.from_iterable(map(_flatten_annotation, get_args(annotation)))]
