"""Digests of a plug-in's source files and of the user modules that they import."""

import ast
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from importlib.util import find_spec, resolve_name
from pathlib import Path

from .errors import InputError
from .settings import compute_digest

_SQUALL_PACKAGE = __name__.partition(".")[0]
_INSTALL_DIRECTORIES = {"site-packages", "dist-packages"}

_digests_at_import: dict[str, tuple[object, str]] = {}
"""Each imported module's `__spec__`, which a reload replaces, and its first digest."""


def compute_module_digests(modules: Iterable[str], plugin_package: str) -> dict[str, str]:
    """Hash the user modules among `modules`, their parent packages and their transitive imports.

    Installed libraries are skipped, except `plugin_package`.
    """
    digests: dict[str, str] = {}
    pending = list(modules)
    while pending:
        module = pending.pop()
        parent = module.rpartition(".")[0]
        pending += [parent] if parent else []
        if module in digests or not (path := _find_source_file(module, plugin_package)):
            continue
        try:
            syntax_tree = parse_code(path.read_bytes())
        except SyntaxError as error:
            raise InputError(f"{path}: invalid Python source: {error}") from error
        digests[module] = compute_digest(ast.unparse(syntax_tree))
        _validate_not_edited(module, digests[module])
        pending += list_imports(syntax_tree, module if path.stem == "__init__" else parent)
    return digests


@lru_cache(64)
def parse_code(source: str | bytes) -> ast.Module:
    """Parse `source`, dropping docstrings and the `if __name__ == "__main__"` block."""
    syntax_tree = ast.parse(source)
    for node in ast.walk(syntax_tree):
        match node:
            case ast.Module() | ast.ClassDef() | ast.FunctionDef() if ast.get_docstring(node):
                del node.body[0]
            case ast.If() if ast.unparse(node.test) == "__name__ == '__main__'":
                node.body.clear()
    return syntax_tree


def list_imports(syntax_tree: ast.AST, package: str) -> Iterator[str]:
    """Yield every name in the import statements of `syntax_tree` that could be a module."""
    for node in ast.walk(syntax_tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= package.count(".") + bool(package):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def _find_source_file(module: str, plugin_package: str) -> Path | None:
    """Return the `.py` file of a user module without importing the module or its parents."""
    package, *submodules = module.split(".")
    if package in (_SQUALL_PACKAGE, "__main__") or package in sys.stdlib_module_names:
        return None
    try:
        spec = find_spec(package)
    except ValueError:
        return None
    if spec is None:
        return None
    candidates = [Path(spec.origin or "")]
    if submodules:
        stems = [Path(root, *submodules) for root in spec.submodule_search_locations or ()]
        candidates = [Path(f"{stem}{end}") for stem in stems for end in ("/__init__.py", ".py")]
    for path in candidates:
        is_library = package != plugin_package and _INSTALL_DIRECTORIES & set(path.parts)
        if not is_library and path.suffix == ".py" and path.is_file():
            return path
    return None


def _validate_not_edited(module: str, digest: str) -> None:
    """Reject a source file that no longer matches the module loaded in this process."""
    spec = getattr(sys.modules.get(module), "__spec__", None)
    imported_spec, imported_digest = _digests_at_import.get(module, (None, digest))
    if spec is None or spec is not imported_spec:
        _digests_at_import[module] = spec, digest
    elif digest != imported_digest:
        raise InputError(
            f"module '{module}' was edited after Python imported it; "
            "reload the module or restart Python"
        )
