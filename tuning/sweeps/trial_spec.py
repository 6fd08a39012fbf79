"""The data that the driver sends to a worker, kept out of the user-visible trial config."""

import json
import platform
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ray.experimental import internal_kv

from ...trainers.core.errors import InputError
from ...trainers.core.fingerprints import load_digests
from ...trainers.core.uris import PortablePath, get_remote_path
from ..config import RunConfig
from ..config.schema import Resources, validate_config
from ..storage.comparability import Fingerprints
from ..storage.inputs import Fingerprinter, validate_fingerprints
from ..storage.run_directory import CACHE_DIRECTORY, SWEEP_FILE
from .plugin_bundle import PluginBundle
from .resources import apply_reserved_resources
from .search import Objective


@dataclass(frozen=True)
class SweepContext:
    """The values that all trials of a sweep share."""

    output_directory: Path
    cache_directory: Path
    objective: Objective
    plugins: PluginBundle
    is_population: bool
    namespace: str = field(default_factory=lambda: f"squall-{uuid.uuid4().hex}")
    """The namespace of the specs in Ray's key-value store, which every node can read."""

    @property
    def scratch_directory(self) -> Path:
        return self.output_directory / CACHE_DIRECTORY / "tune"

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the directories such that a worker receives paths in its own node's cache."""
        keys = "output_directory", "cache_directory"
        return vars(self) | {key: PortablePath(getattr(self, key)) for key in keys}


@dataclass(frozen=True)
class TrialSpec:
    identity: dict[str, Any]
    """The stored form of the `RunIdentity` that the driver computed."""
    swept_values: dict[str, str]
    rung_steps: list[int]
    """The remaining steps at which the run pauses for the scheduler."""
    donor: str | None
    """The PBT run whose snapshot this run continues from."""

    def write_spec(self, context: SweepContext, name: str) -> None:
        internal_kv._internal_kv_put(name, json.dumps(asdict(self)), namespace=context.namespace)


def read_spec(context: SweepContext, name: str) -> TrialSpec:
    return TrialSpec(**json.loads(internal_kv._internal_kv_get(name, namespace=context.namespace)))


def delete_specs(context: SweepContext) -> None:
    for key in internal_kv._internal_kv_list("", namespace=context.namespace):
        internal_kv._internal_kv_del(key, namespace=context.namespace)


class UnusableNodeError(InputError):
    """An error that would fail every trial on this node."""


def load_trial_spec(
    context: SweepContext, name: str, resources: Resources
) -> tuple[TrialSpec, RunConfig]:
    """Load and validate the trial spec on a worker.

    The driver has already validated the spec, so any `InputError` is re-raised as
    `UnusableNodeError`.
    """
    try:
        directory = context.output_directory
        if not (get_remote_path(directory) or (directory / SWEEP_FILE).exists()):
            raise InputError(f"cannot read {directory}; put --out on shared storage, or use a URI")
        context.plugins.install_classes()
        spec = read_spec(context, name)
        config = apply_reserved_resources(validate_config(spec.identity["config"]), resources)
        _validate_inputs(config, spec.identity["fingerprints"], context.cache_directory)
        return spec, config
    except InputError as error:
        raise UnusableNodeError(f"node {platform.node()}: {error}") from error


def _validate_inputs(config: RunConfig, expected: Fingerprints, cache_directory: Path) -> None:
    """Verify every input, because a trial can start days after the driver fingerprinted it."""
    load_digests(cache_directory / "frames")
    actual = Fingerprinter().compute_fingerprints(config)
    validate_fingerprints(actual, expected)
    if missing := sorted(expected.keys() - actual.keys()):
        raise InputError(f"{', '.join(missing)}: no longer readable")
