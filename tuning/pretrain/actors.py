"""Ray actors that each play episodes and return paired rollouts to a single learner."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import ray
import torch
from ray.exceptions import RayError

from ...trainers.core.errors import DivergedError, FailedError, InputError
from ...trainers.core.seeding import make_rng
from ...trainers.core.uris import PortablePath
from ..config.schema import Resources, validate_config
from ..storage.identity import RunIdentity
from ..storage.inputs import validate_files
from ..sweeps.local_ray import get_live_nodes
from ..sweeps.plugin_bundle import PluginBundle
from ..sweeps.resources import (
    apply_reserved_resources,
    compute_worker_bundle,
    count_fitting_bundles,
    describe_hardware,
)
from ..sweeps.runtime_env import propagate_environment
from .episodes import EpisodeRunner, PracticeRun, RolloutPair


class ActorPool:
    def __init__(
        self,
        runs: Sequence[PracticeRun],
        cache_directory: Path,
        actor_count: int | None,
        completed_updates: int,
    ) -> None:
        """Start the actors. Seeds depend on `completed_updates`, so a resume sees new batches."""
        config = runs[0].config
        if config.resources.workers > 1:
            raise InputError("resources.workers must be 1 for pre-training; use more --actors")
        nodes, requested = get_live_nodes(), actor_count or sys.maxsize
        bundle = compute_worker_bundle(config, nodes, requested, can_autoscale=False)
        capacity = count_fitting_bundles(bundle, nodes)
        if actor_count and actor_count > capacity:
            raise InputError(f"--actors {actor_count}: the cluster fits at most {capacity} actors")
        remote: Any = ray.remote(_Actor).options(num_cpus=bundle["CPU"], num_gpus=bundle["GPU"])
        rng = make_rng(config.seed, "actors", completed_updates)
        seeds = rng.integers(2**31, size=actor_count or capacity).tolist()
        with propagate_environment():
            self.actors = [remote.remote() for _ in seeds]
        resources = Resources(cpus=int(bundle["CPU"]), gpus=bundle["GPU"])
        plugins = PluginBundle.from_configs([run.config for run in runs])
        arguments = (
            plugins,
            [run.identity for run in runs],
            resources,
            PortablePath(cache_directory),
        )
        pairs = zip(self.actors, seeds, strict=True)
        devices = _get_results(actor.load_runs.remote(*arguments, seed) for actor, seed in pairs)
        for device in dict.fromkeys(devices):
            print(f"Computing on {device}, in each of {len(seeds)} actors", flush=True)

    def collect_pairs(self, weights: dict[str, torch.Tensor]) -> list[RolloutPair]:
        return _get_results(actor.collect_pair.remote(weights) for actor in self.actors)

    def close(self) -> None:
        for actor in self.actors:
            ray.kill(actor)


def _get_results(tasks: Iterable[Any]) -> list[Any]:
    try:
        return ray.get(list(tasks))
    except RayError as error:
        if isinstance(cause := getattr(error, "cause", None), InputError | DivergedError):
            raise cause from error
        reason = str(error).strip().rpartition("\n")[2]
        raise FailedError(f"an actor failed (repeat the command to resume): {reason}") from error


class _Actor:
    def load_runs(
        self,
        plugins: PluginBundle,
        identities: Sequence[RunIdentity],
        resources: Resources,
        cache_directory: Path,
        seed: int,
    ) -> str:
        """Validate the configs on this node, and return a description of its hardware."""
        plugins.install_classes()
        runs = []
        for identity in identities:
            config = apply_reserved_resources(validate_config(identity.config), resources)
            validate_files(config, identity.fingerprints, "")
            runs.append(PracticeRun(config, identity))
        self.runner = EpisodeRunner(runs, cache_directory, seed)
        return describe_hardware(runs[0].config)

    def collect_pair(self, weights: dict[str, torch.Tensor]) -> RolloutPair:
        return self.runner.collect_pair(weights)
