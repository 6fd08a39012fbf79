"""Smoke tests of the benchmark scripts. No timing is asserted."""

import json
import subprocess
import sys

import pytest

from support import ROOT, TINY, VAL, call_cli, write_config

pytestmark = pytest.mark.slow
SCRIPTS = sorted(path.stem for path in (ROOT / "benchmarks").glob("*.py"))


def run_python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, cwd=ROOT / "benchmarks", text=True).splitlines()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("benchmarks")
    extra_targets = [
        {"name": name, "weather": name, "scenes": 4, "val": VAL} for name in ("rain", "snow")
    ]
    changes = {"targets": TINY["targets"] + extra_targets, "retention": "squall", "steps": 4}
    config = write_config(
        directory / "c.yaml", TINY | changes | {"cache": str(directory / "cache")}
    )
    assert call_cli("train", config, "--out", directory / "run") == 0
    return directory / "run"


def test_all_benchmarks_import():
    assert run_python("-c", f"import {', '.join(SCRIPTS)}; print(step.CLASS_COUNT)") == ["19"]


def test_step_and_yardstick_have_equal_parameter_counts():
    lines = run_python("step.py", "--crop=64", "--steps=4", "--compile=false", "--yardstick")
    plain, result = json.loads(lines[0].removeprefix("plain")), json.loads(lines[-1])
    assert result["parameters"] == plain["parameters"]


def test_routing_scores_each_domain_with_each_expert(run):
    header, *rows = run_python("routing.py", run, "--rendered", "night+rain")
    names = [row.split()[0] for row in rows]
    assert names == ["clear", "night", "fog", "rain", "snow", "night+rain"]
    assert "general clear night fog rain snow" in header


def test_reward_benchmark_prints_a_correlation(run):
    lines = run_python("reward.py", run.with_name("c.yaml"), "--every=1")
    level = next(line.split()[1] for line in lines if line.startswith("teacher-agreement"))
    assert -1 <= float(level) <= 1


def test_overheads_cover_each_retention(run):
    lines = run_python("overheads.py", run.with_name("c.yaml"), "--set=steps=80")
    assert {line.split()[1] for line in lines[:-1]} == {"none:", "paper:", "squall:"}


def test_report_benchmark_writes_a_report(tmp_path):
    run_python("report.py", "--settings=2", "--seeds=2", "--out", tmp_path / "sweep")
    assert (tmp_path / "sweep/report/index.html").is_file()
