import ast
import subprocess
import sys
import tomllib
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from support import ROOT, TINY, write_config

LAYERS = ["trainers", "envs", "agents", "tuning"]
TRAINER_LAYERS = (
    "core data distributed models step inference retention methods model acceleration training"
)
MAY_IMPORT_RAY = {"actors", "rllib", "sweeps"}
SOURCE_FILES = [path for layer in LAYERS for path in (ROOT / layer).rglob("*.py")]


def get_module_parts(path):
    return path.relative_to(ROOT).with_suffix("").parts


def iter_imports(path):
    package = ".".join(["squall", *path.relative_to(ROOT).parent.parts])
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield resolve_name("." * node.level + (node.module or ""), package)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    above = tuple(f"squall.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :])
    for path in (ROOT / layer).rglob("*.py"):
        for name in iter_imports(path):
            assert not name.startswith(above), f"{path} imports {name}"
            assert name.split(".")[0] not in LAYERS, f"{path} imports the bare name {name}"
            assert name.split(".")[0] != "ray" or MAY_IMPORT_RAY & {path.stem, *path.parts}, path


def test_imports_point_down_inside_trainers():
    layers = TRAINER_LAYERS.split()
    for path in (ROOT / "trainers").rglob("*.py"):
        layer = get_module_parts(path)[1]
        for name in iter_imports(path):
            if name.startswith("squall.trainers."):
                assert layers.index(name.split(".")[2]) <= layers.index(layer), f"{path}: {name}"


@pytest.mark.parametrize("package", ["tuning", "agents.rllib"])
def test_submodules_have_no_import_cycle(package):
    # `config` and `storage` both import the migration module, which imports neither.
    prefix, leaf = f"squall.{package}.", "squall.tuning.storage.migration"
    graph = defaultdict(set)
    for path in ROOT.joinpath(*package.split(".")).rglob("*.py"):
        importer = get_module_parts(path)[package.count(".") + 1]
        names = (name for name in iter_imports(path) if name.startswith(prefix) and name != leaf)
        graph[importer] |= {name.removeprefix(prefix).split(".")[0] for name in names} - {importer}
    assert len(list(TopologicalSorter(graph).static_order())) > 1


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    packages = {".".join(["squall", *get_module_parts(path)[:-1]]) for path in SOURCE_FILES}
    assert set(listed) == packages


def test_run_sweep_directory_shadows_no_standard_module():
    assert not {path.stem for path in (ROOT / "tuning").iterdir()} & sys.stdlib_module_names


def run_cli_without_module(module, *arguments):
    code = (
        f"import sys; sys.modules[{module!r}] = None; import squall.tuning.cli as c; exit(c.main())"
    )
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


def test_single_run_needs_no_ray(tmp_path):
    config = write_config(tmp_path / "tiny.yaml", TINY)
    result = run_cli_without_module("ray", "train", config, "--out", tmp_path / "run")
    assert result.returncode == 0, result.stderr
    assert "after fog" in result.stdout


def test_help_needs_no_torch():
    assert "sweep" in run_cli_without_module("torch", "--help").stdout
