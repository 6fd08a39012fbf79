"""Execution of a sweep, from its config to its report."""

from pathlib import Path
from typing import Any

from ...trainers.core.fetch import is_not_weights
from ...trainers.core.uris import get_remote_path
from ...trainers.training.resolution import RawConfig
from ..report.publish import publish_report
from ..run.preflight import run_preflight
from ..storage.guards import lock_directory
from ..storage.migration import remove_tuner_pickles
from ..storage.run_directory import (
    CACHE_DIRECTORY,
    load_digest_cache,
    remove_directory,
    save_digest_cache,
)
from ..storage.sweep_directory import SweepDirectory
from ..tracking.hparams import record_status
from .callbacks import build_callbacks, get_tracker_variables
from .local_ray import get_live_nodes, ray_session, set_environment
from .plan import SweepPlan
from .plugin_bundle import PluginBundle
from .snapshots import remove_snapshots
from .sweep_runs import SweepRuns


def execute_sweep(
    raw_config: RawConfig, output_directory: Path, address: str | None = None
) -> bool:
    """Start or resume the sweep, write its report, and return whether all runs succeeded."""
    plan = SweepPlan(raw_config)
    with set_environment(get_tracker_variables(plan.callbacks), preserve_existing=True):
        callbacks = build_callbacks(plan.callbacks, output_directory)
        with lock_directory(output_directory, select=is_not_weights):
            load_digest_cache(output_directory)
            runs = SweepRuns(plan, SweepDirectory(output_directory))
            save_digest_cache(output_directory)
            remove_tuner_pickles(output_directory)
            if runs.is_complete:
                runs.save_state()
            else:
                _run_trials(runs, callbacks, address)
            if has_succeeded := runs.is_complete:
                # Keep the source-trained weights and the guide for runs that are added later.
                remove_directory(output_directory / CACHE_DIRECTORY / "frames")
                for name in runs.runs if plan.search.pbt else ():
                    remove_snapshots(runs.directory.get_run_directory(name))
        publish_report(output_directory)
    return has_succeeded


def _run_trials(runs: SweepRuns, callbacks: list[Any], address: str | None) -> None:
    # Importing Tune is slow, and a finished sweep does not need it.
    from .searcher import SweepSearcher
    from .trial_queue import TrialQueue
    from .trial_spec import SweepContext, delete_specs
    from .tuner import build_scheduler, run_tuner

    plan, search, output_directory = runs.plan, runs.plan.search, runs.directory.path
    boundary_configs = [run.config for run in plan.boundary_runs]
    configs = [runs.runs[name].config for group in runs.list_trials(runs.runs) for name in group]
    plugins = PluginBundle.from_configs(configs + boundary_configs)
    cache_directory = plan.base.cache or output_directory / CACHE_DIRECTORY
    context = SweepContext(output_directory, cache_directory, search.objective, plugins, search.pbt)
    queue = TrialQueue(runs, context)
    searcher, scheduler = SweepSearcher(queue), build_scheduler(queue)
    run_preflight(configs or boundary_configs, cache_directory)
    with ray_session(address) as is_external_cluster, queue.progress:
        queue.set_cluster(get_live_nodes(), is_external_cluster)
        runs.save_state()
        try:
            run_tuner(queue, searcher, scheduler, callbacks)
        finally:
            # An interrupted worker may exit before it writes its status to TensorBoard.
            # It may also still upload to a remote run, of which this copy is then outdated.
            for name in () if get_remote_path(output_directory) else runs.runs:
                record_status(runs.directory.get_run_directory(name))
        delete_specs(context)
    if queue.error:
        raise queue.error
