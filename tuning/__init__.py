"""Runs and sweeps: the command line, configs, the training loop, Ray Tune and reports."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import sweep, train
    from .cli.select import select
    from .report.dataframe import load_results
    from .report.trajectories import load_trajectories
    from .sweeps.local_ray import ray_session

__all__ = ["load_results", "load_trajectories", "ray_session", "select", "sweep", "train"]

_EXPORT_MODULES = {
    "load_results": ".report.dataframe",
    "load_trajectories": ".report.trajectories",
    "ray_session": ".sweeps.local_ray",
    "select": ".cli.select",
    "sweep": ".api",
    "train": ".api",
}


def __getattr__(name: str) -> Any:
    # Import lazily: PyTorch takes seconds to load, and `squall --help` does not need PyTorch.
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_EXPORT_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
