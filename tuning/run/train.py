"""Execution of one run in this process, without Ray."""

import gc
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ...trainers.core.errors import DivergedError, format_failure_reason
from ...trainers.core.hardware import get_cpu_limit, get_unused_gpu_warning, select_hardware
from ...trainers.distributed.process_group import broadcast_object, is_data_parallel
from ..config import RunConfig
from ..storage.guards import lock_directory, validate_run_directory
from ..storage.identity import RunIdentity, compute_identity
from ..storage.inputs import Fingerprinter, validate_fingerprints
from ..storage.run_directory import (
    CACHE_DIRECTORY,
    RunDirectory,
    load_digest_cache,
    remove_directory,
    save_digest_cache,
)
from ..tracking.progress import ProgressDisplay
from .folds import Fold, FoldRun, list_fold_configs, plan_folds, read_fold_counts
from .guides import GuideRun, copy_guide, plan_guide_run
from .loop import Run
from .preflight import run_preflight


def train_run(config: RunConfig, output_directory: Path) -> dict[str, Any]:
    """Start or resume the run in `output_directory`, and return the content of `results.json`."""
    directory = RunDirectory(output_directory)
    cache_directory = config.cache or directory.path / CACHE_DIRECTORY
    with lock_directory(output_directory):
        load_digest_cache(output_directory)
        fingerprinter = Fingerprinter()
        identity = compute_identity(config, fingerprinter)
        config = fingerprinter.pin_revisions(config)
        validate_run_directory(directory, identity)
        if not directory.is_finished:
            _train_with_progress(configure_hardware(config), identity, directory, cache_directory)
        elif directory.record_file.exists():
            # The data may have moved, and `squall eval` reads its paths from the record.
            directory.write_record(identity.to_stored())
        if guide := plan_guide_run(config, identity, cache_directory):
            copy_guide(guide.directory, directory)
        save_digest_cache(output_directory)
        remove_directory(output_directory / CACHE_DIRECTORY)
    return directory.read_results() or {}


def _train_with_progress(
    config: RunConfig, identity: RunIdentity, directory: RunDirectory, cache_directory: Path
) -> None:
    run_preflight([config], cache_directory, validate_components=not directory.has_checkpoint)
    save_digest_cache(directory.path)
    configs = {"run": config}
    if isinstance(config.guide, RunConfig):
        configs["guide"] = config.guide
    configs |= {f"fold {fold.labelled_fold}": fold for fold in list_fold_configs(config)}
    with ProgressDisplay(len(configs)) as progress:
        for name, run_config in configs.items():
            progress.add_run(name, run_config)
        execute_run(
            config,
            directory,
            cache_directory,
            lambda _, step: progress.update_run("run", step),
            identity=identity,
            on_guide_progress=lambda _, step: progress.update_run("guide", step),
            retain_guide=True,
            on_fold_progress=lambda run, step: progress.update_run(
                f"fold {run.config.labelled_fold}", step
            ),
        )


def configure_hardware(config: RunConfig) -> RunConfig:
    """Set the thread count, print the hardware, and return `config` with the reserved device."""
    config = config.apply_gpu_reservation()
    hardware = select_hardware(config.device, config.precision)
    if cpu_count := config.resources.cpus or get_cpu_limit():
        torch.set_num_threads(cpu_count)
    print(f"Computing on {hardware}, {torch.get_num_threads()} threads", flush=True)
    if warning := get_unused_gpu_warning(config.device):
        print(warning, flush=True)
    return config


def execute_run(
    config: RunConfig,
    directory: RunDirectory,
    cache_directory: Path,
    on_progress: Callable[[Run, int], None],
    swept_values: Mapping[str, str] | None = None,
    identity: RunIdentity | None = None,
    on_guide_progress: Callable[[Run, int], None] = lambda run, step: None,
    retain_guide: bool = False,
    on_fold_progress: Callable[[Run, int], None] = lambda run, step: None,
    run_class: type[Run] = Run,
) -> None:
    """Execute the run in `directory`, which `validate_run_directory` has accepted.

    On an exception, write `failure.txt` and re-raise. If `retain_guide`, copy a trained guide into
    `directory` before the student trains.
    """
    identity = identity or compute_identity(config)
    directory.output.remove_temporary_files()
    directory.write_record(identity.to_stored())
    directory.output.remove_file(directory.failure_file)
    directory.output.remove_file(directory.stop_file)
    try:
        for fold in (folds := plan_folds(config, identity, cache_directory)):
            _train_fold(fold, cache_directory, on_fold_progress)
        if guide := plan_guide_run(config, identity, cache_directory):
            _train_guide(guide, cache_directory, on_guide_progress)
            validate_fingerprints(Fingerprinter().fingerprint_data(config), identity.fingerprints)
            if retain_guide:
                copy_guide(guide.directory, directory)
            trained = {"guide": str(guide.directory.model_file), "guide_model": guide.config.model}
            config = config.model_copy(update=trained)
        arguments = cache_directory, on_progress, swept_values or {}, read_fold_counts(folds)
        run_class(config, identity, directory, *arguments).execute()
    except Exception as error:
        directory.write_failure(f"{format_failure_reason(error)}\n\n{traceback.format_exc()}")
        raise


def _train_fold(fold: Fold, cache: Path, on_progress: Callable[[Run, int], None]) -> None:
    config, identity, directory = fold
    with lock_directory(directory.path, timeout_seconds=-1):
        if not directory.is_finished:
            execute_run(config, directory, cache, on_progress, identity=identity, run_class=FoldRun)
            gc.collect()


def _train_guide(
    guide: GuideRun, cache_directory: Path, on_progress: Callable[[Run, int], None]
) -> None:
    """Train the guide unless it is finished. Concurrent runs block until then."""
    config, identity, directory = guide
    with lock_directory(directory.path, timeout_seconds=-1):
        if not directory.is_finished:
            try:
                execute_run(config, directory, cache_directory, on_progress, identity=identity)
            except DivergedError as error:
                raise DivergedError(f"guide: {error}") from error
            # The guide's networks are in reference cycles; free them before the student's exist.
            gc.collect()
    if is_data_parallel():
        broadcast_object(directory.model_file.read_bytes())  # Ends the guide's `run_replica`.
