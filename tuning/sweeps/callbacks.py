"""Construction of the Tune callbacks that a config names, such as MLflow's and W&B's."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...trainers.core.errors import InputError
from ..config.key_paths import to_mapping
from .runtime_env import strip_url_credentials
from .tune_objects import build_tune_object, convert_argument_errors, get_entry_name

_TRACKERS = {
    "mlflow": "ray.air.integrations.mlflow:MLflowLoggerCallback",
    "wandb": "ray.air.integrations.wandb:WandbLoggerCallback",
}


def build_callbacks(entries: Any, output_directory: Path) -> list[Any]:
    """Build `entries`: each is a name, a mapping of `name` and arguments, or a callback."""
    callbacks = []
    for index, entry in enumerate(_to_list(entries)):
        with convert_argument_errors(f"callbacks.{index}"):
            callbacks.append(_build_callback(entry, output_directory))
    return callbacks


def get_tracker_variables(entries: Any) -> dict[str, str]:
    """Return the default environment of a sweep, which disables the trackers' telemetry."""
    variables = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
    for entry in _to_list(entries):
        # Tune's callback requires an API key unless the variable, not the argument, is `offline`.
        if isinstance(entry, dict) and entry.get("name") == "wandb" and entry.get("mode"):
            variables["WANDB_MODE"] = str(entry["mode"])
    return variables


def _to_list(entries: Any) -> list[Any]:
    return list(entries) if isinstance(entries, list | tuple) else [entries] if entries else []


def _build_callback(entry: Any, output_directory: Path) -> Any:
    from ray.tune import Callback

    if (name := get_entry_name(entry)) in [*_TRACKERS]:
        if not find_spec(name):
            raise InputError(f"callback '{name}' requires the `{name}` extra: pip install {name}")
        defaults = _get_tracker_defaults(name, output_directory)
        entry = defaults | to_mapping(entry) | {"name": _TRACKERS[name]}
        if isinstance(settings := entry.get("settings"), dict) and "base_url" in settings:
            entry["settings"] = settings | {"base_url": strip_url_credentials(settings["base_url"])}
    return build_tune_object(entry, Callback, [*_TRACKERS])


def _get_tracker_defaults(tracker: str, output_directory: Path) -> dict[str, str]:
    """Return default arguments for `tracker`; its environment variables take precedence."""
    defaults = {
        "mlflow": {"experiment_name": ("MLFLOW_EXPERIMENT_NAME", output_directory.name)},
        "wandb": {
            "project": ("WANDB_PROJECT", "squall"),
            "group": ("WANDB_RUN_GROUP", output_directory.name),
            # By default, offline runs would be deleted with Ray's temporary directory.
            "dir": ("WANDB_DIR", str(output_directory)),
        },
    }
    return {key: os.environ.get(*default) for key, default in defaults[tracker].items()}
