"""Startup of a private loopback-only Ray instance, or connection to the user's cluster."""

import logging
import os
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

from ...trainers.core.errors import FailedError, InputError
from ...trainers.core.hardware import get_cpu_limit
from .resources import Bundle, count_local_gpus, get_usable_resources
from .signals import preserve_sigterm_handler

# A socket path has at most 103 bytes, of which Ray uses 64 and the directory name 16.
_MAX_TEMPORARY_PATH_BYTES = 23
_RAY_CLIENT_ERROR = (
    "Ray Client (ray://) is not supported, because the driver reads the run directories; "
    "start the command on a node of the cluster, with --address auto or HOST:6379"
)


@contextmanager
def ray_session(address: str | None = None) -> Iterator[bool]:
    """Connect to the cluster at `address`, reuse this program's Ray, or start a private one.

    Yield whether the cluster is external. On exit, undo only what this function changed.
    """
    import ray

    if ray.is_initialized():
        _validate_connection(address)
        yield True
        return
    with ExitStack() as stack:
        stack.enter_context(set_environment({"RAY_USAGE_STATS_ENABLED": "0"}))
        if address is None:
            stack.enter_context(isolate_ray())
            start = partial(_start_local_ray, stack.enter_context(_create_socket_directory()))
        else:
            start = partial(_join_cluster, address)
        stack.enter_context(preserve_sigterm_handler())
        stack.callback(ray.shutdown)
        with preserve_sigterm_handler():
            start()
        yield address is not None


@contextmanager
def isolate_ray() -> Iterator[None]:
    """Make a Ray instance started in this context bind to loopback and start no dashboard.

    The dashboard process queries cloud metadata addresses, and no public option disables it.
    `patch.object` raises if a Ray release removes an attribute, so this cannot fail silently.
    """
    from ray._private import ray_constants
    from ray._private.node import Node
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Binds to loopback, on Linux too.
        # If this is unset, Ray writes a token to the home directory.
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
    }
    # Ray may have cached the previous token in this process.
    reset_token_cache = AuthenticationTokenLoader.instance().reset_cache
    with (
        set_environment(variables),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(Node, "start_api_server", lambda *args, **kwargs: None),
    ):
        reset_token_cache()
        try:
            yield
        finally:
            reset_token_cache()


def get_live_nodes() -> list[Bundle]:
    import ray

    return [get_usable_resources(node["Resources"]) for node in ray.nodes() if node["Alive"]]


@contextmanager
def set_environment(
    variables: Mapping[str, str], preserve_existing: bool = False
) -> Iterator[None]:
    """Set `variables` temporarily. If `preserve_existing`, set only those that are unset."""
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update({**variables, **previous} if preserve_existing else variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous)


def _create_socket_directory() -> Any:
    default_directory = tempfile.gettempdir()
    is_short = os.name == "nt" or len(os.fsencode(default_directory)) <= _MAX_TEMPORARY_PATH_BYTES
    return tempfile.TemporaryDirectory(
        prefix="squall-", dir=default_directory if is_short else "/tmp", ignore_cleanup_errors=True
    )


def _start_local_ray(temporary_directory: str) -> None:
    import ray

    try:
        ray.init(
            address="local",
            include_dashboard=False,
            num_cpus=get_cpu_limit(),
            # Ray would also count GPUs that PyTorch cannot use.
            num_gpus=count_local_gpus(),
            # Runs put no tensors in the object store.
            object_store_memory=100 * 2**20,
            logging_level=logging.ERROR,
            _temp_dir=temporary_directory,
        )
    except Exception as error:
        # Ray raises a bare `Exception` if an overloaded machine cannot start it within 30 s.
        raise FailedError(f"Ray did not start; rerun the command to retry: {error}") from error


def _join_cluster(address: str) -> None:
    import ray

    if address == "local":
        raise InputError("--address local: omit --address to start a private Ray instance")
    resolved_address = os.environ.get("RAY_ADDRESS") or address if address == "auto" else address
    if "://" in resolved_address:
        raise InputError(f"--address {resolved_address}: {_RAY_CLIENT_ERROR}")
    if resolved_address == "local":
        raise InputError("--address auto: RAY_ADDRESS is 'local', which names no cluster")
    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"--address {address}: {error}") from error


def _validate_connection(address: str | None) -> None:
    import ray

    if ray.util.client.ray.is_connected():
        raise InputError(_RAY_CLIENT_ERROR)
    current_address = ray.get_runtime_context().gcs_address
    if address not in (None, "auto", current_address):
        raise InputError(
            f"address {address}: this program already uses the Ray at {current_address}"
        )
