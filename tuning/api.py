"""The Python API of `squall train` and `squall sweep`."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from pandas import DataFrame

from ..trainers.core.code_digest import ignore_state_changes
from ..trainers.core.errors import FailedError
from ..trainers.core.uris import format_location
from ..trainers.distributed.process_group import get_rank
from .config.resolver import ConfigSource, resolve_config
from .report.dataframe import load_results
from .report.records import read_study
from .report.terminal import print_runs
from .report.verdict_terminal import print_verdict
from .run import train as single_run
from .run.replica import run_replica
from .run.torchrun import join_torchrun
from .storage.output_directory import resolve_config_and_output_directory
from .storage.run_directory import CACHE_DIRECTORY
from .verdict.record import read_verdict


@ignore_state_changes()
def train(
    config: ConfigSource, out: str | Path | None = None, overrides: Sequence[str] = ()
) -> DataFrame:
    """Start or continue one run in this process, and return the results as one row.

    `config` is a preset name, a YAML file, a dict or a resolved config. `overrides` are
    `dotted.key=value` strings. `out` defaults to a directory under `runs/`.
    """
    raw_config, directory = resolve_config_and_output_directory(config, overrides, out, "run")
    with join_torchrun(resolve_config(raw_config), directory) as run_config:
        if get_rank():
            cache_directory = run_config.cache or directory / CACHE_DIRECTORY
            run_replica(single_run.configure_hardware(run_config), cache_directory)
            return DataFrame()
        print(f"Training in {format_location(directory)}", flush=True)
        single_run.train_run(run_config, directory)
    print_runs(read_study(directory))
    has_labels = any(target.val for target in run_config.targets)
    print_verdict(read_verdict(directory), directory, by_class=not has_labels)
    _print_tensorboard_command(directory)
    return load_results(directory)


@ignore_state_changes()
def sweep(
    config: ConfigSource,
    out: str | Path | None = None,
    overrides: Sequence[str] = (),
    address: str | None = None,
) -> DataFrame:
    """Start or continue the config's sweep on Ray Tune, and return a row for each run.

    `address` joins a Ray cluster. If a run fails, `FailedError` is raised after all runs end.
    """
    # Import lazily, so that `train` works without Ray.
    from .sweeps import driver

    raw_config, directory = resolve_config_and_output_directory(config, overrides, out, "sweep")
    print(f"Sweeping in {format_location(directory)}", flush=True)
    succeeded = driver.execute_sweep(raw_config, directory, address)
    _print_tensorboard_command(directory)
    if not succeeded:
        raise FailedError(f"not every run in {directory} finished; see the report for the causes")
    return load_results(directory)


def _print_tensorboard_command(directory: Path) -> None:
    command = shlex.join(["tensorboard", "--logdir", format_location(directory)])
    print(f"Rewards and forgetting per class:\n  {command}")
