"""The digest that identifies the code of a plug-in class in a run's fingerprints.

An importable class is identified by its source files. A class from a notebook, a script or a
function body is identified by the source of its methods and the values that they reference.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

from .errors import InputError
from .object_digest import ObjectHasher
from .settings import compute_digest
from .source_digest import compute_module_digests


class ClassSnapshot(NamedTuple):
    object_digest: str
    """The digest of the definitions and values that exist only in this process."""
    modules: frozenset[str]
    """The modules that those definitions and values reference."""


_registered_snapshots: WeakKeyDictionary[type, ClassSnapshot] = WeakKeyDictionary()
_first_digests: WeakKeyDictionary[type, str] = WeakKeyDictionary()
_active_scopes: list[dict[type, ObjectHasher]] = []


def compute_code_digest(cls: type) -> str:
    """Return a digest that ignores comments, docstrings, formatting and file locations."""
    snapshot = get_class_snapshot(cls)
    module_digests = compute_module_digests(snapshot.modules, cls.__module__.partition(".")[0])
    file_digest = module_digests.get(cls.__module__, "")
    if _first_digests.setdefault(cls, file_digest) != file_digest:
        raise InputError(
            f"class {cls.__qualname__} was created before module '{cls.__module__}' was edited "
            "and reloaded; import the class again"
        )
    return compute_digest(snapshot.object_digest, module_digests)


def get_class_snapshot(cls: type) -> ClassSnapshot:
    if cls in _registered_snapshots:
        return _registered_snapshots[cls]
    hashers = _active_scopes[0] if _active_scopes else {}
    if cls not in hashers:
        hashers[cls] = ObjectHasher(cls)
    return ClassSnapshot(hashers[cls].digest, frozenset(hashers[cls].modules))


def register_class_snapshot(cls: type, snapshot: ClassSnapshot) -> None:
    """Use the driver's `snapshot` on a worker, which receives `cls` without its source."""
    _registered_snapshots[cls] = snapshot


@contextmanager
def ignore_state_changes() -> Iterator[None]:
    """Keep the digests unchanged by what plug-ins write to their variables inside this context.

    A method that appends to a notebook's global list changes state, not code.
    """
    hashers: dict[type, ObjectHasher] = {}
    _active_scopes.append(hashers)
    try:
        yield
    finally:
        _active_scopes.pop()
        for cls, hasher in hashers.items():
            ObjectHasher(cls, hasher.variable_digests)
