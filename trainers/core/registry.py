"""Resolution of component names in configs to classes."""

import pkgutil
import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, get_type_hints

from .errors import InputError, make_unknown_name_error
from .settings import Settings


class Choice(Settings):
    """The config section of a model, method, retention or agent. Subclasses add settings."""

    name: str


class Registry[T]:
    """The classes of one component category. Options are declared by annotating `settings`."""

    def __init__(self, category: str, base_class: type[T], entries: Mapping[str, type[T]]) -> None:
        self.category = category
        self.base_class = base_class
        self.entries = entries

    def get_class(self, name: str) -> type[T]:
        if name in self.entries:
            return self.entries[name]
        if ":" not in name:
            raise make_unknown_name_error(self.category, name, self.entries)
        cls = import_class(name, self.category)
        if not (isinstance(cls, type) and issubclass(cls, self.base_class)):
            raise InputError(f"'{name}' is not a subclass of {self.base_class.__name__}")
        return cls

    def get_settings_type(self, name: str) -> type[Choice]:
        return get_type_hints(self.get_class(name))["settings"]

    def get_setting_names(self, name: str) -> Collection[str]:
        """Return the keys that a config may set for the component `name`."""
        return self.get_settings_type(name).model_fields

    def parse_settings(self, value: Any) -> Choice:
        """Validate a name, or a mapping of `name` and settings."""
        if isinstance(value, Choice):
            return value
        values = {"name": value} if isinstance(value, str) else value
        if not isinstance(values, dict) or not isinstance(values.get("name"), str):
            raise InputError(f"expected a name, or a mapping with `name`, not {value!r}")
        return self.get_settings_type(values["name"]).model_validate(values)


_registered_classes: dict[str, type] = {}
"""Classes that were passed as objects and cannot be imported by name."""


def import_class(name: str, category: str = "class") -> Any:
    """Return the registered or imported object for `name`, which has the form `module:Class`."""
    if name in _registered_classes:
        return _registered_classes[name]
    # Console scripts omit the working directory from `sys.path`, but users keep modules there.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise InputError(f"cannot import {category} '{name}': {error}") from error


def register_class(name: str, cls: type) -> None:
    """Make `import_class(name)` return `cls` in this process."""
    _registered_classes.pop(name, None)
    with suppress(InputError):
        if import_class(name) is cls:
            return
    _registered_classes[name] = cls


def get_config_name(cls: type, registries: Iterable[Registry[Any]]) -> str:
    """Return the registry name of `cls`, or else register it as `module:Class`."""
    for registry in registries:
        for name, entry in registry.entries.items():
            if entry is cls:
                return name
    name = f"{cls.__module__}:{cls.__qualname__}"
    register_class(name, cls)
    return name
