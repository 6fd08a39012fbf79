"""The function that Tune sends to a worker. It defers heavy imports to `import_without_gc`."""

import pickle
import sys
from typing import Any

from ray import tune

from ..fast_import import import_without_gc


def build_trainable(context: object) -> Any:
    """Build the trainable for a `SweepContext`, pickled so that loading it can be deferred."""
    function = tune.with_parameters(_start_trial, context=pickle.dumps(context))
    return tune.with_resources(function, _build_placement_group)


def import_trial() -> Any:
    name = f"{__package__}.trial"
    return sys.modules.get(name) or import_without_gc(name)


def _start_trial(settings: dict[str, Any], context: bytes) -> None:
    import_trial().run_trial(settings, pickle.loads(context))


def _build_placement_group(settings: dict[str, Any]) -> tune.PlacementGroupFactory:
    resources = settings["resources"]
    bundle = {"CPU": resources["cpus"], "GPU": resources["gpus"]}
    bundles = [dict(bundle) for _ in range(resources["workers"])]
    # The first bundle is the trial's. With several workers, the trial only starts Ray Train.
    return tune.PlacementGroupFactory(bundles if len(bundles) == 1 else [{}, *bundles])
