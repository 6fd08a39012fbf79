"""Construction of the Tune callbacks, searchers and schedulers that a config names."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...trainers.core.errors import InputError, format_failure_reason, make_unknown_name_error
from ...trainers.core.registry import Registry
from ..config.key_paths import copy_nodes, drop_keys, to_mapping
from ..storage.sweep_directory import parse_swept_value


class NotPersisted:
    """A mixin that keeps an object, and any secret in it, out of the files that Tune writes."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Tune pickles its components for `Tuner.restore`, which Squall never calls.
        return tuple, ()

    def __deepcopy__(self, memo: Any) -> Any:
        return self


def get_entry_name(entry: Any) -> Any:
    return to_mapping(entry).get("name")


def build_tune_object(entry: Any, base_class: type, names: list[str], **defaults: Any) -> Any:
    """Build `entry`: an instance, `module:Class`, or a mapping of that `name` and arguments.

    `names` are the built-in names, for the error message. `defaults` apply to the parameters that
    the class has. A string argument is parsed, unless its parameter is annotated with `str`.
    """
    if isinstance(entry, base_class):
        return entry
    if not isinstance(name := get_entry_name(entry), str):
        # The entry may contain a secret, so the message omits its value.
        raise InputError(f"expected a {base_class.__name__}, a name, or a mapping with `name`")
    if ":" not in name:
        raise make_unknown_name_error("name", name, names, [*names, "module:Class"])
    cls: type = Registry(base_class.__name__, base_class, {}).get_class(name)
    annotations = {p.name: str(p.annotation) for p in inspect.signature(cls).parameters.values()}
    arguments = {key: value for key, value in defaults.items() if key in annotations}
    for key, value in drop_keys(to_mapping(entry), "name").items():
        accepts_string = re.search(r"\bstr\b", annotations.get(key, ""))
        is_mapping = isinstance(value, dict) and key not in annotations
        arguments[key] = value if accepts_string or is_mapping else copy_nodes(value, _parse_scalar)
    return cls(**arguments)


@contextmanager
def convert_argument_errors(key_path: str) -> Iterator[None]:
    """Raise a constructor's error as an `InputError`. Tune validates arguments with `assert`."""
    try:
        yield
    except (AssertionError, ImportError, TypeError, ValueError) as error:
        raise InputError(f"{key_path}: {format_failure_reason(error)}") from error


def _parse_scalar(node: Any) -> Any:
    return parse_swept_value(node) if isinstance(node, str) else node
