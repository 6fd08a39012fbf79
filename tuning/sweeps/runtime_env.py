"""Propagation of the driver's Weights & Biases and Hugging Face variables to Ray actors."""

import os
import re
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

_PREFIXES = "WANDB_", "HF_"


def propagate_environment() -> AbstractContextManager[Any]:
    """Add the variables to the `runtime_env` of every actor that this process creates.

    Tune and its W&B callback create their actors without an option for this, and the job's
    `runtime_env` is fixed if the calling program has started Ray. Ray sends the values to the
    nodes and writes nothing to the output directory.
    """
    from ray.actor import ActorClass
    from ray.runtime_env import RuntimeEnv

    create_actor = ActorClass._remote

    def create_with_variables(*arguments: Any, **options: Any) -> Any:
        runtime_env = dict(options.get("runtime_env") or {})
        runtime_env["env_vars"] = _collect_variables() | runtime_env.get("env_vars", {})
        return create_actor(*arguments, **options | {"runtime_env": RuntimeEnv(**runtime_env)})

    return mock.patch.object(ActorClass, "_remote", create_with_variables)


def strip_url_credentials(url: str) -> str:
    """Remove `user:password@` from a W&B URL: W&B logs the URL, and authenticates by API key."""
    return re.sub(r"(?<=://)[^/]*@", "", url)


def _collect_variables() -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name.startswith(_PREFIXES)}
    # WANDB_SERVICE is the address of a socket that belongs to the driver's own W&B run.
    variables.pop("WANDB_SERVICE", None)
    if url := variables.get("WANDB_BASE_URL"):
        variables["WANDB_BASE_URL"] = strip_url_credentials(url)
    return variables
