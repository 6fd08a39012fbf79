"""The import paths and plug-in classes that a Ray worker needs from the calling program."""

import inspect
import pickle
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ...trainers.core.code_digest import get_class_snapshot, register_class_snapshot
from ...trainers.core.errors import InputError, format_failure_reason
from ...trainers.core.registry import register_class
from ..config import RunConfig
from ..storage.inputs import collect_plugin_classes


@dataclass(frozen=True)
class PluginBundle:
    import_paths: list[str]
    pickled_classes: bytes
    """The plug-in classes. Classes defined in a notebook or script are pickled by value."""

    @classmethod
    def from_configs(cls, configs: Iterable[RunConfig]) -> Self:
        from ray import cloudpickle

        classes = {k: v for config in configs for k, v in collect_plugin_classes(config).items()}
        main = vars(sys.modules["__main__"])
        names = {name for value in classes.values() for name in _iter_forward_references(value)}
        referenced = {name: main[name] for name in names & main.keys()}
        snapshots = {name: get_class_snapshot(value) for name, value in classes.items()}
        try:
            definitions = cloudpickle.dumps((classes, snapshots, referenced))
        except (TypeError, RuntimeError, pickle.PicklingError) as error:
            raise InputError(
                f"{', '.join(classes)}: cannot pickle the class and the global variables that it "
                f"references for Ray's workers ({format_failure_reason(error)})"
            ) from error
        return cls([str(Path(path).resolve()) for path in (*sys.path, ".")], definitions)

    def install_classes(self) -> None:
        sys.path += [path for path in self.import_paths if path not in sys.path]
        try:
            classes, snapshots, referenced = pickle.loads(self.pickled_classes)
        except ImportError as error:
            raise InputError(f"cannot import the config's classes: {error}") from error
        vars(sys.modules["__main__"]).update(referenced)
        for name, plugin_class in classes.items():
            register_class(name, plugin_class)
            register_class_snapshot(plugin_class, snapshots[name])


def _iter_forward_references(cls: type[Any]) -> Iterable[str]:
    """Yield the names in the string annotations of `cls`, which are resolved only on the worker."""
    for base in cls.__mro__:
        if base.__module__ == "__main__":
            for annotation in inspect.get_annotations(base).values():
                yield from re.findall(r"\w+", annotation) if isinstance(annotation, str) else ()
