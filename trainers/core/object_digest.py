"""Digests of classes, functions and values that exist only in memory, such as a notebook's."""

import ast
import copyreg
import hashlib
import inspect
import sys
from annotationlib import Format, get_annotations
from collections.abc import Iterator, Mapping
from functools import cache, cached_property, reduce
from types import CellType, CodeType, FunctionType, ModuleType, NoneType
from typing import Any

import torch
from pydantic import BaseModel

from .settings import compute_digest
from .source_digest import list_imports, parse_code

_initial_digests: dict[tuple[str, str], str] = {}
"""By variable name and digest after a run: the digest before that run modified the variable."""


class ObjectHasher:
    """A traversal of everything that `root` references, down to importable names.

    A variable that differs from `earlier_digests` counts as its earlier value from then on.
    """

    def __init__(self, root: type, earlier_digests: Mapping[str, str] | None = None) -> None:
        self.variable_digests: dict[str, str] = {}
        self.modules: set[str] = set()
        self._earlier_digests = earlier_digests or {}
        self._ancestor_ids: list[int] = []
        self._unpicklable_count = 0
        self.digest = compute_digest(self._hash_variables({root.__name__: root}, ""))

    def _hash_variables(self, variables: Mapping[str, Any], key_path: str) -> dict[str, str]:
        digests, unpicklable_count = {}, self._unpicklable_count
        for name, value in variables.items():
            path = f"{key_path}.{name}"
            digest = self._hash_value(value, path)
            if self._earlier_digests.get(path, digest) != digest:
                _initial_digests[name, digest] = self._earlier_digests[path]
            digests[name] = _initial_digests.get((name, digest), digest)
            self.variable_digests[path] = digests[name]
        self._unpicklable_count = unpicklable_count
        return digests

    def _hash_value(self, value: Any, key_path: str) -> str:
        if id(value) in self._ancestor_ids:
            return "cycle"
        self._ancestor_ids.append(id(value))
        serialized = self._serialize_value(value, key_path)
        self._ancestor_ids.pop()
        return compute_digest(type(value).__name__, serialized)

    def _serialize_value(self, value: Any, key_path: str) -> Any:
        if type(value) in (NoneType, bool, int, float, complex, str):
            return repr(value)
        if type(value) is bytes:
            return hashlib.sha256(value).hexdigest()
        if type(value) in (set, frozenset):
            return sorted(self._hash_value(item, f"{key_path}[]") for item in value)
        if type(value) in (list, tuple, dict):
            items = enumerate(value.items() if type(value) is dict else value)
            return [self._hash_value(item, f"{key_path}[{index}]") for index, item in items]
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            return value.__name__
        if isinstance(value, type | FunctionType) and _is_importable(value):
            self.modules.add(value.__module__)
            return value.__qualname__
        if isinstance(value, type):
            return self._hash_variables(_get_class_members(value), key_path)
        if isinstance(value, FunctionType):
            return self._serialize_function(value, key_path)
        return self._serialize_instance(value, key_path)

    def _serialize_function(self, function: FunctionType, key_path: str) -> Any:
        module = function.__globals__.get("__name__")
        if module != function.__module__ and (wrapped := vars(function).get("__wrapped__")):
            # An imported decorator's wrapper, whose internals change with the library's version.
            self.modules.add(str(module))
            return function.__code__.co_qualname, self._hash_value(wrapped, key_path)
        syntax_tree = _parse_function(function.__code__, id(function.__code__))
        self.modules.update(list_imports(syntax_tree, "") if syntax_tree else ())
        code = ast.unparse(syntax_tree) if syntax_tree else function.__code__
        variables: dict[str, Any] = {"<defaults>": (function.__defaults__, function.__kwdefaults__)}
        variables |= zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        variables |= _collect_globals(function.__code__, function.__globals__)
        return self._hash_value(code, key_path), self._hash_variables(variables, key_path)

    def _serialize_instance(self, value: Any, key_path: str) -> str | None:
        """Hash the state of `value`, unless it is a resource such as a file or a log writer."""
        unpicklable_count = self._unpicklable_count
        try:
            state = _get_object_state(value)
        except Exception:  # `__reduce_ex__` may raise any exception type.
            self._unpicklable_count += 1
            return None
        digest = self._hash_value(state, key_path)
        holds_resource = self._unpicklable_count > unpicklable_count
        return None if holds_resource and _is_importable(type(value)) else digest


def _is_importable(definition: Any) -> bool:
    module = sys.modules.get(definition.__module__)
    if definition.__module__ == "__main__" or getattr(module, "__spec__", None) is None:
        return False
    names = definition.__qualname__.split(".")
    return reduce(lambda parent, name: getattr(parent, name, None), names, module) is not None


def _get_class_members(cls: type) -> dict[str, Any]:
    """Return the bases, methods, attributes and settings type, without interpreter internals."""
    members = {
        name: value
        for name, value in vars(cls).items()
        if name not in ("__annotate_func__", "_abc_impl")
        and (isinstance(value, FunctionType | classmethod) or not name.startswith("__"))
    }
    if issubclass(cls, BaseModel):
        members |= {name: field.default for name, field in cls.model_fields.items()}
    settings_type = get_annotations(cls, format=Format.FORWARDREF).get("settings")
    if isinstance(settings_type, str):
        settings_type = getattr(sys.modules.get(cls.__module__), settings_type, None)
    return members | {"<bases>": cls.__bases__, "<settings>": settings_type}


def _get_object_state(value: Any) -> Any:
    """Return what pickle would store, or an equivalent that is equal in every process."""
    match value:
        case torch.Tensor():
            data = value.detach().to_dense().cpu().flatten().contiguous().view(torch.uint8)
            return str(value.dtype), tuple(value.shape), data.numpy().tobytes()
        case CodeType():
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        case CellType():
            return value.cell_contents
        case property():
            return value.fget, value.fset
        case cached_property():
            return value.func
        case _ if hasattr(type(value), "cache_info") or type(value) in (staticmethod, classmethod):
            return value.__wrapped__
        case Mapping() if type(value).__module__ == "builtins":
            return dict(value)
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    return [list(item) if isinstance(item, Iterator) else item for item in reduced]


@cache
def _parse_function(code: CodeType, code_id: int) -> ast.Module | None:
    """Return the function's syntax tree, or `None` for a lambda or for code from `exec` or stdin.

    The cache keeps the running version when a script is edited later. Equal code objects can have
    different signatures in the source, so `code_id` is part of the cache key.
    """
    try:
        # `inspect` finds the source of `python -c` only for a function that has a module.
        source = inspect.getsource(_make_function(code, {"__name__": "__main__"}))
        syntax_tree = parse_code(f"if True:\n{source}" if source[0].isspace() else source)
    except OSError, SyntaxError:
        return None
    definitions = (node for node in ast.walk(syntax_tree) if isinstance(node, ast.FunctionDef))
    return syntax_tree if any(node.name == code.co_name for node in definitions) else None


def _collect_globals(code: CodeType, namespace: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the global variables that `code` and its nested functions reference."""
    yield from inspect.getclosurevars(_make_function(code, namespace)).globals.items()
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _collect_globals(constant, namespace)


def _make_function(code: CodeType, namespace: dict[str, Any]) -> FunctionType:
    """Wrap `code` for the functions of `inspect`, which accept no bare code object."""
    return FunctionType(code, namespace, closure=tuple(CellType(None) for _ in code.co_freevars))
