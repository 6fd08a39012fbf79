"""Reading of the finished runs of another sweep, for the control agents."""

from collections.abc import Iterator
from pathlib import Path

from ...agents.controls import FinishedRun
from .run_directory import RunDirectory
from .sweep_directory import SweepDirectory


def read_finished_runs(sweep_directory: Path) -> Iterator[FinishedRun]:
    """Yield the finished runs, except superseded runs, which the manifest no longer lists."""
    listed = SweepDirectory(sweep_directory).manifest.runs
    for results_file in sorted(sweep_directory.glob("*/results.json")):
        if listed and results_file.parent.name not in listed:
            continue
        if (directory := RunDirectory(results_file.parent)).contains_run:
            config, results = directory.read_config(), directory.read_results() or {}
            yield FinishedRun(config["agent"]["name"], config["seed"], results["curriculum"])
