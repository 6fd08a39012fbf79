import importlib
import linecache
import pickle
import subprocess
import sys
import threading

import pytest

from squall.trainers.core.code_digest import (
    compute_code_digest,
    get_class_snapshot,
    ignore_state_changes,
    register_class_snapshot,
)
from squall.trainers.core.errors import InputError

PLUGIN_FILES = {
    "my_plugin/__init__.py": "VERSION = 1",
    "my_plugin/agents.py": '''
import my_helpers
from .tables import TABLE

S = set()
S.add(1)

class Custom:
    """A docstring."""

    def act(self):
        from my_namespace.inner import lazy
        return my_helpers.shift(S, TABLE, lazy.LIMIT)

if __name__ == "__main__":
    print("script")
''',
    "my_plugin/tables.py": "TABLE = [3, 4]",
    "my_plugin/unrelated.py": "UNRELATED = 5",
    "my_helpers.py": "import json\ndef shift(*values):\n    return values[::-1]",
    "my_namespace/inner/lazy.py": "LIMIT = 6\nraise RuntimeError('must not be imported')",
}
CELL = """
import dataclasses, enum, functools, numpy as np, torch
from pathlib import Path
from squall.trainers.core.registry import Choice

WEIGHTS = torch.tensor([1.0, 2.0], dtype=torch.bfloat16)
LARGE = np.zeros(5000)
LARGE[2500] = 3
NAMES = {"road", "car", "sky"}
LAYER = torch.nn.Linear(1, 1, bias=False)
LAYER.weight.data.fill_(4)
ROOT = Path("tables")
scale = functools.partial(max, 5)
negate = lambda value: -value
log, call_count = [], 0
count = "unrelated global with the name of an attribute"

class Mode(enum.Enum):
    FAST = 6

@dataclasses.dataclass
class Limits:
    upper: int = 7

LIMITS = Limits(upper=8)

@functools.cache
def get_offset(default=9):
    return default

class CustomSettings(Choice):
    @property
    def factor(self):
        return 10

class Base:
    @staticmethod
    def get_bias():
        return 11

class Custom(Base):
    settings: CustomSettings
    count = 12

    @torch.no_grad()
    def act(self):
        global call_count
        call_count += 1
        Custom.count += 1
        Custom.cached = log.append(self)
        return WEIGHTS, LAYER, ROOT, LIMITS, Mode.FAST, scale, negate, get_offset() + 13

    def iterate(self):
        return (LARGE[index] for index in range(len(NAMES)))
"""


@pytest.fixture
def import_plugin(tmp_path, monkeypatch):
    """Return a function that writes the plug-in with one edit and imports it from scratch."""

    def unload_modules():
        for name in [name for name in sys.modules if name.startswith(("my_plugin", "my_helpers"))]:
            del sys.modules[name]

    def write_and_import(old="", new=""):
        for name, source in PLUGIN_FILES.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(source.replace(old, new))
        unload_modules()
        importlib.invalidate_caches()
        return importlib.import_module("my_plugin.agents").Custom

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    yield write_and_import
    unload_modules()


@pytest.fixture(params=["source", "no source"])
def run_cell(request, monkeypatch):
    """Return a function that executes a cell like IPython, or like a plain `exec`."""

    def execute_cell(source, namespace=None):
        filename = f"<cell-{hash(source)}>"
        if request.param == "source":
            entry = len(source), None, source.splitlines(keepends=True), filename
            monkeypatch.setitem(linecache.cache, filename, entry)
        namespace = namespace or {"__name__": "__main__"}
        exec(compile(source, filename, "exec"), namespace)
        return namespace

    return execute_cell


@pytest.mark.parametrize(
    ("old", "new", "is_change"),
    [
        ("S.add(1)", "S.add(2)", True),
        ("[3, 4]", "[4, 3]", True),
        ("[::-1]", "[::1]", True),
        ("LIMIT = 6", "LIMIT = 7", True),
        ("VERSION = 1", "VERSION = 2", True),
        ('"""A docstring."""', '"""Another docstring."""  # A comment.', False),
        ("S.add(1)", "S.add(\n    1,\n)", False),
        ('"script"', '"another script"', False),
        ("UNRELATED = 5", "UNRELATED = 6", False),
    ],
)
def test_module_digest_covers_transitive_imports(import_plugin, old, new, is_change):
    original = compute_code_digest(import_plugin())
    assert (compute_code_digest(import_plugin(old, new)) != original) == is_change


def test_edit_after_import_requires_reloading_the_edited_module(import_plugin, tmp_path):
    original = compute_code_digest(cls := import_plugin())
    (tmp_path / "my_helpers.py").write_text("def shift(*values):\n    return values")
    with pytest.raises(InputError, match="module 'my_helpers' was edited"):
        compute_code_digest(cls)
    importlib.reload(sys.modules["my_helpers"])
    assert compute_code_digest(cls) != original


def test_class_from_before_a_reload_is_rejected(import_plugin):
    compute_code_digest(stale_class := import_plugin())
    import_plugin("S.add(1)", "S.add(2)")
    with pytest.raises(InputError, match="import the class again"):
        compute_code_digest(stale_class)


def test_cell_digest_covers_every_referenced_definition_and_value(run_cell):
    original = compute_code_digest(run_cell(CELL)["Custom"])
    for old, new in [
        *((f" {value}\n", " 0\n") for value in (3, 6, 7, 10, 11, 12, 13)),
        *((f"{value})", "0)") for value in (4, 5, 8, 9)),
        ("2.0]", "2.5]"),
        ('"sky"', '"bus"'),
        ('"tables"', '"other"'),
        ("-value", "~value"),
        ("log, call_count = [], 0", "log, call_count = [1], 0"),
    ]:
        assert compute_code_digest(run_cell(CELL.replace(old, new))["Custom"]) != original, old
    for source in (CELL, f"\n# A comment.\n{CELL}\nprint()", CELL.replace("unrelated", "other")):
        assert compute_code_digest(run_cell(source)["Custom"]) == original


def test_edit_of_a_global_tensor_in_a_later_cell_changes_the_digest(run_cell):
    namespace = run_cell(CELL)
    original = compute_code_digest(namespace["Custom"])
    assert compute_code_digest(run_cell("WEIGHTS[0] = 5", namespace)["Custom"]) != original


def test_state_written_during_a_run_does_not_change_the_digest(run_cell, monkeypatch):
    monkeypatch.setattr("squall.trainers.core.object_digest._initial_digests", {})
    cls = (namespace := run_cell(CELL))["Custom"]
    original = compute_code_digest(cls)
    for _ in range(2):
        with ignore_state_changes():
            assert compute_code_digest(cls) == original
            cls().act()
            assert compute_code_digest(cls) == original
    assert compute_code_digest(cls) == original
    assert compute_code_digest(run_cell("WEIGHTS += 1", namespace)["Custom"]) != original


def test_global_resource_does_not_change_the_digest(run_cell):
    source = "class Custom:\n    def act(self):\n        return writer"
    namespaces = [{"__name__": "__main__", "writer": threading.Thread()} for _ in range(2)]
    assert len({compute_code_digest(run_cell(source, ns)["Custom"]) for ns in namespaces}) == 1


def test_worker_gets_the_digest_of_the_driver(run_cell):
    cls = run_cell("class Custom:\n    def act(self):\n        return 1")["Custom"]
    expected, snapshot = compute_code_digest(cls), pickle.dumps(get_class_snapshot(cls))
    received_class = type("Custom", (), {"__module__": "__main__"})
    register_class_snapshot(received_class, pickle.loads(snapshot))
    assert compute_code_digest(received_class) == expected


@pytest.mark.slow
def test_digest_is_equal_in_a_script_and_in_python_c(tmp_path):
    program = f"{CELL}\nfrom {compute_code_digest.__module__} import compute_code_digest\n"
    (tmp_path / "script.py").write_text(program := f"{program}print(compute_code_digest(Custom))")
    commands = [sys.executable, tmp_path / "script.py"], [sys.executable, "-c", program]
    assert len({subprocess.check_output(command) for command in commands}) == 1
